import numpy as np
import pytest

import rtkernels as rk
from tests.ops.logits_cases import DTYPES, assert_top_k, fenced, garbage_workspace, hard_rows, host, normal, softmax
from tests.support import assert_same, poisoned

gpu = pytest.mark.gpu
INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("row", "temperature", "probabilities", "token_ids"),
    [
        (np.log([1, 4, 2, 1]), 1, [1 / 2, 1 / 4, 1 / 8], [1, 2, 0]),
        (np.log([1, 4, 2, 1]), 0.5, [16 / 22, 4 / 22, 1 / 22], [1, 2, 0]),
        ([1, 7, 7, 2], 0, [1, 0, 0], [1, 2, 3]),
        ([-0.0, 0.0, -0.0, 0.0], 1, [1 / 4] * 3, [0, 1, 2]),
        ([NAN, -INF, 5, NAN], 1, [1, 0, 0], [2, 0, 1]),
        ([NAN] * 4, 1, [0, 0, 0], [0, 1, 2]),
        ([NAN] * 4, 0, [0, 0, 0], [0, 1, 2]),
        ([1, INF, 2, INF], 1, [1 / 2, 1 / 2, 0], [1, 3, 2]),
    ],
)
def test_rows_by_hand(device, row, temperature, probabilities, token_ids):
    log_probs, ids = rk.topk_log_probs(row, 3, temperature=temperature, device=device)
    assert ids.tolist() == token_ids
    np.testing.assert_allclose(np.exp(log_probs), probabilities, rtol=1e-6)


def test_the_reference_equals_a_full_sort():
    logits = normal(np.random.default_rng(0), (2, 3, 999))
    order = np.argsort(-logits.astype(np.float32), kind="stable")[..., :50]
    expected = np.take_along_axis(np.log(softmax(logits, 0.75)), order, -1)
    assert_top_k(rk.topk_log_probs(logits, 50, temperature=0.75, device="cpu"), (expected, order))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("vocab", "k"),
    [
        *[(1, 1), (7, 7), (1017, 33), (1018, 1), (9001, 8), (4099, 100), (2048, 2048), (5003, 513)],
        *[pytest.param(vocab, k, marks=gpu) for vocab in (50257, 163840) for k in (1, 8, 64, 200, 512, 1024, 2048)],
    ],
)
def test_hard_rows_are_exact(cuda, vocab, k, dtype):
    logits = hard_rows(np.random.default_rng(vocab + k), vocab, dtype)
    assert_top_k(rk.topk_log_probs(fenced(logits), k), rk.topk_log_probs(logits, k, device="cpu"))


@pytest.mark.parametrize(("vocab", "k"), [(70001, 600), (300007, 20), pytest.param(3_000_001, 2048, marks=gpu)])
def test_long_rows(cuda, vocab, k):
    logits = normal(np.random.default_rng(k), vocab)
    assert_top_k(rk.topk_log_probs(logits, k, device=cuda), rk.topk_log_probs(logits, k, device="cpu"))


@pytest.mark.parametrize(
    ("shape", "index"),
    [
        ((2, 4, 300), np.s_[:, 1:, :257]),
        ((5, 300), np.s_[::-2, 5:]),
        ((2, 3, 3, 40), np.s_[:, ::2, 1:]),
        ((2, 2, 2, 3, 40), np.s_[..., 1:, :]),
        ((0, 3, 40), np.s_[:]),
        ((3, 0, 40), np.s_[:]),
    ],
)
def test_views_with_a_temperature_for_each_request(cuda, shape, index):
    logits = normal(np.random.default_rng(1), shape)
    temperature = np.float32([0.6, 0, 1.7])[: len(logits[index])]
    expected = rk.topk_log_probs(logits[index], 5, temperature=temperature, device="cpu")
    out = [rk.empty((*expected[0].shape[:-1], 7), dtype).fill(9)[..., 1:6] for dtype in (np.float32, np.int32)]
    there = rk.to_device(logits)[index]
    assert rk.topk_log_probs(there, 5, temperature=rk.to_device(temperature), out=out)[0] is out[0]
    assert_top_k(out, expected)
    assert_top_k(rk.topk_log_probs(logits[index], 5, temperature=temperature, device=cuda), expected)


def test_bad_temperatures_on_the_device_mean_argmax_and_spare_other_requests(cuda):
    logits = normal(np.random.default_rng(2), (5, 100))
    actual = rk.topk_log_probs(rk.to_device(logits), 4, temperature=rk.to_device([NAN, -1, 1e-40, INF, 1], "f"))
    assert_top_k(actual, rk.topk_log_probs(logits, 4, temperature=[0, 0, 0, 1e30, 1], device="cpu"))


@pytest.mark.parametrize("shape", [(3, 5000), pytest.param((64, 163840), marks=gpu)])
def test_bits_repeat_whatever_the_workspace_holds_and_the_batch_is(cuda, shape):
    logits = rk.to_device(normal(np.random.default_rng(3), shape))
    first = [host(array) for array in rk.topk_log_probs(logits, 64)]
    workspace = garbage_workspace(lambda workspace: rk.topk_log_probs(logits, 64, workspace=workspace))
    for rows in (np.s_[:], np.s_[1:2], np.s_[:]):
        for again, before in zip(rk.topk_log_probs(logits[rows], 64, workspace=workspace), first, strict=True):
            assert host(again).tobytes() == before[rows].tobytes()


def test_scratch_is_small_and_a_smaller_workspace_is_refused(cuda):
    logits, workspace = rk.to_device(normal(np.random.default_rng(4), (2, 32000))), rk.Workspace()
    rk.topk_log_probs(logits, 2048, workspace=workspace)
    assert 0 < workspace.nbytes < logits.nbytes / 7
    with pytest.raises(ValueError, match=f"workspace has 256 bytes; this call needs {workspace.nbytes:,}"):
        rk.topk_log_probs(logits, 2048, workspace=rk.Workspace(rk.empty(256, np.uint8)))


@gpu(free_gib=6)
def test_rows_more_than_four_gib_apart():
    logits, apart = normal(np.random.default_rng(5), (2, 5000)), 2**31 // 5000 + 1
    rows = rk.empty((apart + 1, 5000), "bfloat16")[::apart]
    for row in range(2):
        rows[row].copy_from(logits[row])
    assert_top_k(rk.topk_log_probs(rows, 9), rk.topk_log_probs(logits, 9, device="cpu"))
    assert host(rk.sample_tokens(rows)).tolist() == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"k": 0}, ValueError, "k is 0; it should be from 1 to 2048"),
        ({"k": 11}, ValueError, "k is 11; it should be at most 10"),
        ({"k": 2.0}, TypeError, "k is 2.0"),
        ({"logits": np.zeros((2, 0))}, ValueError, r"logits has shape \[2, 0\]"),
        ({"logits": np.float32(1)}, ValueError, r"logits has shape \[\]"),
        ({"temperature": -1}, ValueError, "temperature is -1; it should be from 0"),
        ({"temperature": NAN}, ValueError, "temperature is nan"),
        ({"temperature": None}, TypeError, "temperature is None"),
        ({"temperature": [1, INF]}, ValueError, r"temperature\[1\] is inf"),
        ({"temperature": [1, 1, 1]}, ValueError, r"temperature has shape \[3\]; it should be \[2\]"),
        ({"out": np.zeros((2, 3))}, TypeError, "out is a ndarray; it should be a tuple"),
        ({"out": (np.zeros((1, 3), "f"), np.zeros((1, 3), "i"))}, ValueError, r"out.log_probs has shape \[1, 3\]"),
    ],
)
def test_bad_arguments_are_named(device, arguments, error, message):
    with pytest.raises(error, match=message):
        rk.topk_log_probs(**{"logits": np.zeros((2, 10)), "k": 3, **arguments}, device=device)


def test_layouts_that_would_need_a_copy_are_refused(cuda):
    logits = rk.empty((2, 2, 3, 2, 10), "float16")
    with pytest.raises(ValueError, match="last axis should be dense"):
        rk.topk_log_probs(logits[..., ::2], 3)
    with pytest.raises(ValueError, match="axes 1 to 2 should be evenly spaced"):
        rk.topk_log_probs(logits[:, :, 1:], 3)
    with pytest.raises(TypeError, match="logits is float64"):
        rk.topk_log_probs(rk.empty(10, np.float64), 3)


@pytest.mark.parametrize(
    ("shape", "budget", "k"),
    [
        ((3, 4, 1501), 20, None),
        ((3, 4, 1501), 64, 3),
        ((3, 2, 5), 40, None),
        ((3, 2, 50), 4, 30),
        ((3, 1, 50), 0, None),
        pytest.param((3, 15, 163840), 2048, None, marks=gpu),
    ],
)
def test_a_tree_from_logits_is_the_tree_of_their_top_k(device, shape, budget, k):
    logits = normal(np.random.default_rng(budget), shape)
    temperature, counts = [0.5, 1, 2], {"root_tokens": [7, 0, 9], "budgets": [budget, budget // 2, 9999]}
    draft = rk.topk_log_probs(logits, k or min(shape[-1], 2048), temperature=temperature, device=device)
    tree = rk.build_tree_from_logits(logits, budget, k=k, temperature=temperature, **counts, device=device)
    assert_same(tree, rk.build_tree(*draft, budget, **counts, device="cpu"))


def test_a_tree_from_a_sliced_view_without_a_batch_axis(cuda):
    logits = fenced(normal(np.random.default_rng(6), (5, 1111)))[1:]
    workspace = garbage_workspace(lambda workspace: rk.build_tree_from_logits(logits, 16, workspace=workspace))
    out = poisoned(rk.Tree.empty(None, 16))
    assert rk.build_tree_from_logits(logits, 16, root_tokens=3, out=out, workspace=workspace) is out
    assert_same(out, rk.build_tree(*map(host, rk.topk_log_probs(logits, 16)), 16, root_tokens=3, device="cpu"))


def test_a_tree_ends_at_a_row_of_nan_and_is_a_chain_at_temperature_zero(device):
    logits = normal(np.random.default_rng(7), (2, 4, 30), np.float32)
    logits[0, 1] = NAN
    tree = rk.build_tree_from_logits(logits, 8, temperature=[1, 0], device=device)
    assert tree.depths[0].tolist() == [0] + [1] * 8 and not tree.status.any()
    assert tree.sizes[1] == 5 and tree.tokens[1, 1:5].tolist() == logits[1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": np.zeros(9)}, r"it should be \[B, L, V\] or \[L, V\]"),
        ({"logits": np.zeros((65, 9))}, "L = 65"),
        ({"k": 10}, "k is 10; it should be at most 9"),
        ({"budgets": [1, -1]}, r"budgets\[1\] is -1"),
        ({"temperature": [1, 1, 1]}, r"temperature has shape \[3\]"),
    ],
)
def test_bad_arguments_for_a_tree_are_named(device, arguments, message):
    with pytest.raises(ValueError, match=message):
        rk.build_tree_from_logits(**{"logits": np.zeros((2, 3, 9)), "budget": 4, **arguments}, device=device)
