"""A request runs out of pages, or of RoPE rows, in the middle of its tree."""

import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.support import DRAFTS, assert_same

CHAIN = [[10, 11, 12, 13, 14]], [[-1, 0, 1, 2, 3]]
AGREES = [[11, 12, 13, 14, 15]]


def fitting_nodes(tree, b, table, prefix, page_size, max_position):
    for node in range(tree.sizes[b]):
        column = (prefix + node) // page_size
        if column >= len(table) or table[column] < 0 or prefix + tree.depths[b, node] >= max_position:
            return node
    return tree.sizes[b]


@pytest.mark.parametrize(("budget", "page_size"), [(7, 1), (64, 16), (300, 4)])
def test_a_trimmed_tree_is_the_tree_of_a_smaller_budget(device, budget, page_size):
    rng = np.random.default_rng(budget)
    draft, roots = (DRAFTS["log_probs"], DRAFTS["token_ids"]), DRAFTS["root_tokens"]
    tree = rk.build_tree(*draft, budget, root_tokens=roots, budgets=[budget] * 15 + [3], device="cpu")
    table = rng.integers(0, 99, (16, (400 + budget // 2) // page_size + 1))
    prefixes = np.array([*rng.integers(400 - budget, 400, 8), *rng.integers(394, 400, 7), 0])
    table[np.arange(4), (prefixes[:4] + rng.integers(0, budget // 2, 4)) // page_size] = -1
    sizes = tree.sizes.copy()
    kept = np.array([fitting_nodes(tree, b, table[b], prefixes[b], page_size, 400) for b in range(16)])
    assert len(set(sizes - kept)) > 3

    cut = rk.trim_tree(tree, table, prefixes, page_size, max_position=400, device=device)
    expected = rk.build_tree(*draft, budget, root_tokens=roots, budgets=np.maximum(kept - 1, 0), device="cpu")
    expected.sizes[kept == 0] = 0
    assert cut.tolist() == (sizes - kept).tolist()
    assert_same(tree, expected)


def test_no_batch_axis_and_padding_requests(device):
    tree = rk.tree_from_parents(CHAIN[0][0], CHAIN[1][0], device="cpu")
    assert rk.trim_tree(tree, [0], -1, 2, max_position=0, device=device) == 0 and tree.sizes == 5
    assert rk.trim_tree(tree, [0, 1], 1, 2, device=device) == 2 and tree.sizes == 3
    assert rk.trim_tree(tree, [0, 1], 4, 2, device=device) == 3 and tree.sizes == 0
    accepted = rk.accept_tree(tree, AGREES[0], device=device)
    assert accepted.counts == 0 and accepted.last_tokens == 10


@pytest.mark.parametrize(
    ("place", "sizes"), [*itertools.product(["cpu", "host", "device"], ["array", "number"]), ("host", "list")]
)
def test_no_node_without_a_slot_is_accepted(cuda, place, sizes):
    """Room for all; the table's end; a hole before more pages; no room for the root; a padding request."""
    put, where = (rk.to_device, {}) if place == "device" else (np.array, {"device": "cpu" if place == "cpu" else cuda})
    table, lens = put([[0, 1, 2], [0, 1, 2], [0, -1, 2], [0, 1, 2], [0, 1, 2]]), put([0, 3, 1, 6, -1])
    tree = rk.tree_from_parents(*(put(rows * 5) for rows in CHAIN), **where)
    tree.sizes = {"array": tree.sizes, "list": [5] * 5, "number": 5}[sizes]
    _, slots = rk.tree_slots(tree, table, lens, 2, **where)
    assert (np.asarray(slots) >= 0).sum(1).tolist() == [5, 3, 1, 0, 0]
    assert rk.accept_tree(tree, put(AGREES * 5), **where).numpy().counts.tolist() == [5, 3, 1, 0, 5]


def test_a_graph_starts_from_the_number_in_sizes_at_each_replay(cuda):
    tree, targets, table = rk.tree_from_parents(*map(rk.to_device, CHAIN)), rk.to_device(AGREES), rk.to_device([[0]])
    tree.sizes, lens = 5, rk.to_device([0])
    with rk.capture() as graph:
        rk.tree_slots(tree, table, lens, 8)
        accepted = rk.accept_tree(tree, targets)
    for length, count in [(6, 2), (8, 0), (0, 5)]:
        lens.copy_from([length])
        graph.replay()
        assert accepted.counts.numpy() == count


def test_a_graph_stops_at_the_tables_end_and_goes_on_with_another_page(cuda):
    tokens, parents, targets, table, lens = map(rk.to_device, (*CHAIN, AGREES, [[0, 1, -1]], np.int32([31])))
    cache = rk.empty((3, 16, 8)).fill(0)
    with rk.capture() as graph:
        tree = rk.tree_from_parents(tokens, parents)
        cut = rk.trim_tree(tree, table, lens, 16, max_position=35)
        accepted = rk.accept_tree(tree, targets)
        rk.compact_kv([cache], accepted, table, lens, out=lens)

    def step():
        graph.replay()
        return [array.numpy().item() for array in (cut, accepted.counts, lens, accepted.last_tokens)]

    assert step() == [4, 1, 32, 11]
    assert step() == [5, 0, 32, 10]
    table.copy_from([[0, 1, 2]])
    assert step() == [2, 3, 35, 13]


def test_any_device_lengths_are_safe(cuda):
    tree = rk.tree_from_parents(*(rk.to_device(rows * 4) for rows in CHAIN))
    tree.sizes.copy_from([5, 5, 99, -3])
    lens = rk.to_device(np.array([2**63 - 1, 2**32, 0, 0]))
    assert rk.trim_tree(tree, rk.to_device([[0]] * 4), lens, 4).numpy().tolist() == [5, 5, 1, 0]


@pytest.mark.parametrize("kind", ["mla", "grouped-query"])
def test_nodes_beyond_the_rope_table_leave_the_legal_ones_right(cuda, kind):
    """Prefix 62 and 64 rows: two nodes of the five are legal, and attention reads the slots of all five."""
    rng = np.random.default_rng(0)
    row = (576,) if kind == "mla" else (1, 64)
    x, q = (rng.standard_normal((1, 5, *shape)).astype("bfloat16") for shape in (row, (2, row[-1])))
    before, angles = np.full((2, 80, *row), np.nan, "bfloat16"), rng.uniform(0, 7, (64, 32))
    before[:, :62] = rng.standard_normal((62, *row))

    def attend(size, put, **where):
        tree = rk.tree_from_parents(*map(put, CHAIN), sizes=size, **where)
        table, caches = put([[0, 1, 2, 3, 4]]), put(before.reshape(2, 5, 16, *row))
        rope = (
            put(np.hstack([np.cos(angles), np.sin(angles)]).astype("f")),
            *rk.tree_slots(tree, table, 62, 16, **where),
        )
        if kind == "mla":
            rk.store_mla_kv(put(x), put(np.ones(512, "f")), *rope, caches[0], **where)
            return rk.tree_mla_attention(put(q), caches[0], table, 62, tree, scale=0.05, **where)
        rotated = rk.rope_store_kv(put(q), put(x), put(x), *rope, *caches, **where)
        return rk.tree_attention(rotated, *caches, table, 62, tree, scale=0.1, **where)

    ours, legal = attend(5, rk.to_device).numpy().astype("f"), attend(2, np.array, device="cpu").astype("f")
    assert np.isnan(ours[:, 2:]).all()
    np.testing.assert_allclose(ours[:, :2], legal[:, :2], atol=0.01)


def test_wrong_arguments_are_named_and_the_tree_is_kept(device):
    tree = rk.tree_from_parents(*CHAIN, device="cpu")
    good = {"tree": tree, "block_table": [[0]], "prefix_lens": [0], "page_size": 2, "device": device}
    for change, error, message in [
        ({"tree": CHAIN}, TypeError, "it should be a Tree"),
        ({"tree": rk.Tree(tree.tokens[:, :3], *tree._arrays()[1:])}, ValueError, r"tree.tokens has shape \[1, 3\]"),
        ({"block_table": [0]}, ValueError, "block_table has shape"),
        ({"page_size": 3}, ValueError, "page_size is 3"),
        ({"max_position": -1}, ValueError, "max_position is -1"),
    ]:
        with pytest.raises(error, match=message):
            rk.trim_tree(**good | change)
    assert tree.sizes == 5
