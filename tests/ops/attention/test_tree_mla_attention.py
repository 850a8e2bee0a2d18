"""MLA's own shapes and errors. test_attention.py has the promises that it shares with tree_attention."""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.attention_cases import SCALE, Case

gpu = pytest.mark.gpu


def test_the_reference_is_causal_attention_over_each_root_path():
    case = Case.random([5, 0], 40, 2, page_size=4, dtype="float16")
    o, lse = rk.tree_mla_attention(*case.on_host(), scale=SCALE, return_lse=True, device="cpu")
    for b, node in np.ndindex(2, 40):
        path = [node]
        while path[-1]:
            path.append(case.tree.parents[b, path[-1]])
        prefix = case.prefix_lens[b]
        latents = case.caches[0][case.rows(b, np.r_[:prefix, prefix + np.array(path)])].astype(float)
        weights = np.exp(SCALE * case.q[b, node].astype(float) @ latents.T)
        np.testing.assert_allclose(o[b, node], weights @ latents[:, :512] / weights.sum(-1)[:, None], 1e-3, 1e-6)
        np.testing.assert_allclose(lse[b, node], np.log(weights.sum(-1)), 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("prefix_lens", "nodes", "heads", "page_size", "dtype", "sizes"),
    [
        ([0], 1, 1, 1, "bfloat16", None),
        ([700], 3, 4, 64, "bfloat16", None),
        ([33, -1, 0, 250], 7, 12, 8, "float16", [7, 7, 3, 1]),
        ([0, 31], 70, 1, 2, "bfloat16", [70, 40]),
        ([9, 64], 14, 20, 256, "bfloat16", [14, 2]),
        pytest.param([4096 - 32], 32, 8, 64, "bfloat16", None, marks=gpu),
        pytest.param([0, 1000], 2049, 1, 16, "bfloat16", [2049, 1500], marks=gpu),
        pytest.param([77], 257, 64, 32, "float16", None, marks=gpu),
        pytest.param([300, 5, -7], 9, 128, 4, "bfloat16", [9, 4, 9], marks=gpu),
        pytest.param([20000] + [100] * 31, 17, 8, 128, "float16", None, marks=gpu),
        pytest.param(list(range(-3, 600, 2)), 2, 5, 1, "bfloat16", None, marks=gpu),
    ],
)
def test_within_tolerance_of_float64(backend, prefix_lens, nodes, heads, page_size, dtype, sizes):
    case = Case.random(prefix_lens, nodes, heads, page_size, dtype, sizes)
    case.check(*case.run(backend))


@gpu
@pytest.mark.parametrize("seed", range(18))
def test_random_shapes(backend, seed):
    rng = np.random.default_rng(seed)
    batch, nodes, heads = rng.integers(1, 7), rng.integers(1, 100), rng.choice([1, 3, 4, 8, 12, 20])
    prefix_lens = (2 ** rng.uniform(0, 11, batch)).astype(int) - 2
    dtype, sizes = ("bfloat16", "float16")[seed % 2], rng.integers(1, 2 * nodes + 1, batch).clip(max=nodes)
    case = Case.random(prefix_lens, nodes, heads, 1 << seed % 9, dtype, sizes, seed)
    case.check(*case.run(backend))


def test_wrong_arguments_are_named(device):
    case = Case.random([20], 3, 2)
    good = dict(zip(("q", "cache", "block_table", "prefix_lens", "tree"), case.on_host(), strict=True))
    for change, error, message in [
        ({"q": case.q[..., :512]}, ValueError, r"q has shape \[1, 3, 2, 512\]"),
        ({"q": np.zeros((1, 3, 129, 576), "bfloat16")}, ValueError, "1 to 128 heads"),
        ({"q": case.q[:, :2]}, ValueError, "tree.mask has shape.*q has 2 nodes"),
        ({"q": case.q.astype("float16")}, TypeError, "q is float16; it should be bfloat16"),
        ({"cache_scale": 0.0}, ValueError, "cache_scale is 0.0"),
        ({"cache": case.caches[0][:, :12]}, ValueError, "page size is 12"),
        ({"cache": case.caches[0][0]}, ValueError, "cache has shape"),
        ({"block_table": case.block_table[0]}, ValueError, "block_table has shape"),
        ({"block_table": [[0, 99]]}, ValueError, r"block_table\[0, 1\] is 99"),
        ({"prefix_lens": [999]}, ValueError, "needs 1002 tokens"),
        ({"prefix_lens": [1, 2]}, ValueError, "prefix_lens has shape"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": None}, TypeError, "scale is a NoneType"),
        ({"backend": "flash"}, ValueError, "backend is 'flash'"),
        ({"plan": 0}, TypeError, "plan_attention"),
        ({"return_lse": True, "out": case.q}, TypeError, "a tuple of o, lse"),
        ({"workspace": 0}, TypeError, "Workspace"),
    ]:
        with pytest.raises(error, match=message):
            rk.tree_mla_attention(**{**good, "scale": SCALE, "device": device, **change})
