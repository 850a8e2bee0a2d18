import numpy as np
import pytest

import rtkernels as rk
from tests.support import assert_same


def lone_roots(batch, nodes):
    return rk.tree_from_parents(
        np.full((batch, nodes), 7), np.full((batch, nodes), -1), sizes=1, max_depth=0, device="cpu"
    )


def test_levels_give_the_best_tree(device):
    """Where every node of a level offers the same, `build_tree` knows the answer."""
    rng, tree = np.random.default_rng(0), lone_roots(1, 40)
    log_probs, token_ids = np.log(-np.sort(-rng.dirichlet([0.4] * 5, 6))).astype("f"), np.arange(30).reshape(6, 5)
    for depth in range(6):
        offers = (np.tile(one[depth], (1, 40, 1)) for one in (log_probs, token_ids))
        before, (tree, sources) = tree, rk.grow_tree(tree, *offers, depth, device=device)
        tree, sources = tree.numpy(), np.asarray(sources)[0, : tree.numpy().sizes[0]]
        is_new = tree.depths[0, : len(sources)] == depth + 1
        stands_for = np.where(is_new, tree.parents[0, : len(sources)], np.arange(len(sources)))
        assert (sources >= 40).tolist() == is_new.tolist()
        assert before.scores[0, sources % 40].tolist() == tree.scores[0, stands_for].tolist()
    best, order = rk.build_tree(log_probs, token_ids, 39, root_tokens=7, device="cpu"), np.argsort(-tree.scores[0])
    assert tree.tokens[0, order].tolist() == best.tokens.tolist() and tree.max_depth == 6


@pytest.mark.parametrize(("nodes", "k"), [(33, 3), (1, 1), (200, 16), (2049, 64)])
def test_ties_bad_offers_and_growing_in_place(cuda, nodes, k):
    rng, wanted, sources = np.random.default_rng(k), lone_roots(2, nodes), rk.empty((2, nodes), "int32")
    tree = rk.Tree(*map(rk.to_device, wanted._arrays()), 0)
    for depth in range(4):
        log_probs = rng.choice(np.float32([0.5, 0, -1, -2, -np.inf, np.nan]), (2, nodes, k))
        token_ids = rng.integers(99, size=log_probs.shape)
        wanted, its_sources = rk.grow_tree(wanted, log_probs, token_ids, depth, device="cpu")
        assert (
            rk.grow_tree(tree, rk.to_device(log_probs), rk.to_device(token_ids), depth, out=(tree, sources))[0] is tree
        )
        assert_same(tree, wanted)
        assert sources.numpy().tolist() == its_sources.tolist()


def test_wrong_arguments_are_named(device):
    tree, offers = rk.tree_from_parents([[1, 2]], [[-1, 0]], device="cpu"), np.zeros((1, 2, 3), "i")
    with pytest.raises(ValueError, match=r"log_probs has shape \[1, 1, 3\]"):
        rk.grow_tree(tree, offers[:, :1].astype("f"), offers, 0, device=device)
    with pytest.raises(TypeError, match="a tuple of a Tree and the sources"):
        rk.grow_tree(tree, offers.astype("f"), offers, 0, out=tree, device=device)
    tree.scores[0, 1] = 1
    with pytest.raises(ValueError, match=r"tree.scores\[0, 1\] is 1.0; it should be at most its parent's"):
        rk.grow_tree(tree, offers.astype("f"), offers, 0, device=device)
