"""exact=True: a row has the bits of decoding its text a token at a time."""

import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.dispatch.run import plan_for
from rtkernels.ops.attention import launches
from rtkernels.ops.attention.config import FAR_FROM
from rtkernels.ops.attention.schedule import Heads
from rtkernels.runtime.device import get_device
from tests.ops.attention_cases import Case

gpu = pytest.mark.gpu


@pytest.fixture(params=["portable", "hopper"])
def backend(request, cuda):
    if request.param == "hopper" and get_device().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def early_strands(monkeypatch):
    """Far tokens from position 192 on, in two strands, so that short texts cross every boundary."""
    for size in FAR_FROM:
        monkeypatch.setitem(FAR_FROM, size, 192)
    monkeypatch.setattr(Heads, "strand_bits", 1)
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


def with_deep_trees(case, seed=0):
    """Each has a path as deep as may be, with branches stored among its nodes."""
    rng, parents = np.random.default_rng(seed), np.full(case.tree.parents.shape, -1)
    for row in parents:
        depths, tip = [0], 0
        for node in range(1, len(row)):
            on_path = rng.random() < 0.7 and depths[tip] < 64
            row[node] = tip if on_path else rng.choice(np.flatnonzero(np.array(depths) < 64))
            depths.append(depths[row[node]] + 1)
            tip = node if on_path else tip
    tree = rk.tree_from_parents(np.zeros_like(parents), parents, sizes=case.tree.sizes, device="cpu")
    return dataclasses.replace(case, tree=tree)


def decoded_alone(case, b, node, page_size=32):
    """That node's text, in order on other pages, in a table that has no room to spare."""
    prefix = case.prefix_lens[b]
    path = np.arange(node + 1)
    if case.tree is not None:
        path = np.flatnonzero(np.unpackbits(case.tree.mask[b, node].view(np.uint8), bitorder="little"))
    tokens = np.r_[:prefix, prefix + path]
    pages = -(-len(tokens) // page_size)
    caches = [np.resize(one[case.rows(b, tokens)], (pages, page_size, *one.shape[2:])) for one in case.caches]
    options = {name: value for name, value in case.options.items() if name != "causal"}
    root = rk.tree_from_parents([[0]], [[-1]], device="cpu")
    lens = np.array([len(tokens) - 1], np.int32)
    return Case(case.q[b, None, node, None], caches, np.arange(pages, dtype=np.int32)[None], lens, root, options)


def check_exact(case, backend, nodes_each):
    o, lse = case.run(backend, exact=True)
    case.check(o, lse)
    sizes = np.full(len(o), o.shape[1]) if case.tree is None else case.tree.sizes
    for b in np.flatnonzero((case.prefix_lens >= 0) & (sizes > 0)):
        for node in np.unique(np.linspace(sizes[b] - 1, 0, nodes_each).astype(int)):
            alone = decoded_alone(case, b, node).run(backend, exact=True)
            assert o[b, node].tobytes() == alone[0].tobytes(), f"request {b}, node {node}"
            assert lse[b, node].tobytes() == alone[1].tobytes(), f"request {b}, node {node}"


def test_the_balanced_schedule_fails_this_test(cuda):
    case = with_deep_trees(Case.random([120], 30, 4, dtype="float16", kv=(1, 64)))
    alone = [decoded_alone(case, 0, node).run("portable")[0][0, 0] for node in range(30)]
    assert (case.run("portable")[0][0] != alone).any()


@pytest.mark.parametrize(("heads", "kv"), [(3, (1, 64)), (2, (2, 96)), (20, (1, 128))], ids=str)
def test_near_tokens(backend, heads, kv):
    case = Case.random([0, 141, -1, 15, 7], 21, heads, sizes=[21, 20, 5, 3, 1], kv=kv)
    check_exact(with_deep_trees(case), backend, 3)


def test_a_path_of_the_greatest_depth(cuda, early_strands):
    case = with_deep_trees(Case.random([191], 100, 1, kv=(1, 64)))
    assert case.tree.depths.max() == 64
    check_exact(case, "portable", 4)


@pytest.mark.parametrize("kv", [None, (2, 64), (1, 128), (1, 256), (2, 512)], ids=str)
def test_trees_that_cross_into_the_next_strand(backend, early_strands, kv):
    case = Case.random([188, 5, 444], 9, 4, 8 if kv == (2, 64) else 16, sizes=[9, 2, 8], kv=kv)
    check_exact(with_deep_trees(case), backend, 2)


@pytest.mark.parametrize("kv", [None, (1, 128), (1, 512)], ids=str)
def test_an_fp8_cache(backend, early_strands, kv):
    check_exact(with_deep_trees(Case.random([445], 7, 3, kv=kv)).in_fp8(), backend, 2)


@pytest.mark.parametrize("window", [3, 40, 300])
@pytest.mark.parametrize("is_tree", [True, False], ids=["tree", "block"])
def test_windows_sinks_and_caps(backend, early_strands, window, is_tree):
    case = with_deep_trees(Case.random([550, 30], 36, 2, kv=(1, 64)))
    check_exact((case if is_tree else case.as_block(True)).using(window, sinks=True, soft_cap=20.0), backend, 2)


@pytest.mark.parametrize(("chunk", "width"), [(280, 64), (7, 64), (280, 512)])
def test_a_tree_that_crosses_into_the_next_chunk(backend, early_strands, chunk, width):
    case = with_deep_trees(Case.random([550, 30], 24, 2, kv=(1, width)))
    check_exact(case.using(chunk, chunked=True), backend, 3)


@pytest.mark.parametrize("width", [64, 256])
def test_a_bad_value_reaches_only_the_nodes_that_see_it_and_changes_no_other_bit(cuda, width):
    case = Case.random([45], 20, 2, kv=(1, width))
    before = case.run("portable", exact=True)[0][0]
    case.caches[1][case.rows(0, 45 + 7)] = np.nan
    after, sees = case.run("portable", exact=True)[0][0], case.tree.mask[0, :, 0] >> 7 & 1 == 1
    assert np.isnan(after[sees].astype("f")).all() and after[~sees].tobytes() == before[~sees].tobytes()


@pytest.mark.parametrize("width", [128, 256])
def test_a_cluster_gives_the_bits_of_one_block(cuda, monkeypatch, width):
    case, results = with_deep_trees(Case.random([330], 2, 3, kv=(1, width))), set()
    for bits in ((), (1,), launches._NEAR_RANK_BITS):
        monkeypatch.setattr(launches, "_NEAR_RANK_BITS", bits)
        plan_for.cache_clear()
        results.add(case.run("auto", exact=True)[0].tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("width", [64, 256, 512])
def test_unsplit_prompts_have_the_same_bits_in_any_batch(backend, width):
    case = Case.random([0, 520, 0], 140, 2, kv=(1, width)).as_block(True)
    o, lse = case.run(backend, split=False)
    case.check(o, lse)
    for b, count in enumerate((9, 30, 131)):
        alone = dataclasses.replace(
            case,
            q=case.q[b, None, :count],
            block_table=case.block_table[b, None],
            prefix_lens=case.prefix_lens[b, None],
        )
        assert alone.run(backend, split=False)[0].tobytes() == o[b, :count].tobytes()


def test_what_cannot_be_exact_is_refused():
    case = Case.random([3], 2, 1, kv=(1, 64))
    with pytest.raises(ValueError, match="leave plan= out"):
        case.attend(*case.on_host(), exact=True, plan=case.plan(case.prefix_lens, case.tree, device="cpu"))
    with pytest.raises(ValueError, match="pass causal=True"):
        (block := case.as_block(False)).attend(*block.on_host(), exact=True)


@gpu
@pytest.mark.parametrize("seed", range(28))
def test_random_batches_about_the_real_boundaries(backend, seed):
    rng, kv = np.random.default_rng(seed), [None, (3, 64), (2, 96), (8, 128), (1, 128), (2, 256), (2, 512)][seed % 7]
    heads = kv[0] * rng.choice([1, 3, 4]) if kv else rng.choice([5, 16, 64])
    far_from = FAR_FROM[kv[1] if kv else 576]
    nodes, dtype = rng.choice([2, 17, 64, 100]), rng.choice(["bfloat16", "float16"])
    prefixes = [
        rng.integers(200),
        far_from - rng.integers(20),
        far_from + 128 * rng.integers(1, 20) + 64 - rng.integers(20),
    ]
    case = Case.random(prefixes, nodes, heads, rng.choice([4, 64]), dtype, rng.integers(1, nodes + 1, 3), seed, kv)
    case = with_deep_trees(case, seed)
    case = case.in_fp8() if seed // 7 == 1 else case
    check_exact(
        case.using(rng.choice([100, far_from + 300]), True, 30.0) if kv and seed // 7 == 2 else case, backend, 6
    )
