import numpy as np
import pytest

import rtkernels as rk
from tests.support import DRAFTS, assert_same, poisoned


@pytest.fixture
def tree():
    """0 -> 1 (10) -> 3 (30) -> 5 (50); 2 repeats 1's token, and 4 is 3's sibling."""
    return rk.tree_from_parents([7, 10, 10, 30, 40, 50], [-1, 0, 0, 1, 1, 3], max_depth=3, device="cpu")


@pytest.mark.parametrize(
    ("targets", "limits", "path"),
    [
        ([10, 30, 0, 50, 0, 60], {}, [0, 1, 3, 5]),
        ([10, 40, 0, 50, 41, 60], {}, [0, 1, 4]),
        ([11, 30, 0, 50, 0, 60], {}, [0]),
        ([10, 30, 0, 50, 0, 60], {"stop_tokens": [99, 30]}, [0, 1]),
        ([10, 30, 0, 50, 0, 60], {"stop_tokens": {7, 40}}, [0, 1, 3, 5]),
        ([0, 30, 0, 50, 0, 60], {"stop_tokens": np.zeros(2, int)}, [0]),
        ([10, 30, 0, 50, 0, 60], {"max_tokens": 3}, [0, 1, 3]),
        ([10, 30, 0, 50, 0, 60], {"max_tokens": 0}, []),
    ],
)
def test_walks_by_hand(device, tree, targets, limits, path):
    accepted = rk.accept_tree(tree, targets, **limits, device=device)
    tokens, padding = [targets[node] for node in path], [-1] * (4 - len(path))
    assert accepted.counts == len(path)
    assert accepted.path.tolist() == path + padding and accepted.tokens.tolist() == tokens + padding
    assert accepted.last_tokens == (tokens or [7])[-1]


@pytest.mark.parametrize("budget", [0, 64, 287, 288, 2048])
def test_equals_the_reference_on_real_trees(cuda, budget):
    rng = np.random.default_rng(budget)
    draft, budgets = (DRAFTS["log_probs"], DRAFTS["token_ids"]), rng.integers(budget // 2, budget + 1, 16)
    tree = rk.build_tree(*draft, budget, budgets=budgets, root_tokens=DRAFTS["root_tokens"], device="cpu")
    rank = rng.choice(3, tree.depths.shape, p=[0.85, 0.1, 0.05])
    targets = DRAFTS["token_ids"][np.arange(16)[:, None], np.minimum(tree.depths, 14), rank].astype(np.int64)
    max_tokens, stops = rng.integers(0, 30, 16), DRAFTS["token_ids"][8:12, 5, 0].tolist()
    expected = rk.accept_tree(tree, targets, stop_tokens=stops, max_tokens=max_tokens, device="cpu")
    assert budget == 0 or expected.counts.max() > 5

    there = rk.build_tree(
        *map(rk.to_device, draft),
        budget,
        budgets=rk.to_device(budgets),
        root_tokens=rk.to_device(DRAFTS["root_tokens"]),
    )
    out = poisoned(rk.Accepted.empty(16, 15, device=cuda))
    assert_same(
        rk.accept_tree(there, rk.to_device(targets), stop_tokens=stops, max_tokens=rk.to_device(max_tokens), out=out),
        expected,
    )


def test_the_deepest_chain(device):
    chain = rk.tree_from_parents(np.arange(65), np.arange(65) - 1, device=device)
    assert rk.accept_tree(chain, np.arange(65) + 1, device=device).path.tolist() == list(range(65))


def test_unused_nodes_are_never_entered(device, tree):
    tree.sizes = np.int32(3)
    assert rk.accept_tree(tree, [10, 30, 0, 50, 0, 60], device=device).counts == 2


def test_a_corrupt_device_tree_gives_a_bounded_walk(cuda):
    parents = [[1, 0, 1, 2], [-1, 2, 1, 3], [-1, 2**30, -(2**30), 0], [-1, 0, 1, 2]]
    tree = rk.Tree.empty(4, 3, max_depth=2, device=cuda)
    tree.tokens.fill(5), tree.parents.copy_from(parents), tree.sizes.copy_from([2**30, 4, 4, 4])
    accepted = rk.accept_tree(tree, rk.empty((4, 4), np.int32).fill(5), max_tokens=rk.to_device([9, 9, 9, -1])).numpy()
    assert accepted.path.tolist() == [[0, 1, 2], [0, -1, -1], [0, 3, -1], [-1, -1, -1]]


def test_bad_host_values_are_named(device, tree):
    with pytest.raises(ValueError, match="max_tokens is -1"):
        rk.accept_tree(tree, [0] * 6, max_tokens=-1, device=device)
    with pytest.raises(ValueError, match="stop_tokens has 64"):
        rk.accept_tree(tree, [0] * 6, stop_tokens=range(64), device=device)
    tree.parents[1] = 3
    with pytest.raises(ValueError, match=r"tree.parents\[1\] is 3"):
        rk.accept_tree(tree, [0] * 6, device=device)
