"""This family's parts of the sanitizers' workload."""

import numpy as np

import rtkernels as rk


def pairs():
    rng = np.random.default_rng(0)
    scores = -rng.exponential(8, (4, 5, 37, 37)).astype(np.float32)
    scores[3] = -1  # ties, for the merge search
    log_probs, token_ids = rk.to_device(scores), rk.to_device(rng.integers(99, size=(4, 5, 37)))
    for budget in (9, 200, 520):
        rk.build_tree_from_pairs(log_probs, token_ids, budget, budgets=rk.to_device([999, 0, 5, 9])).numpy()


def growing():
    rng, roots = np.random.default_rng(0), rk.to_device([[-1] * 70] * 2)
    tree = rk.tree_from_parents(rk.to_device([[5] * 70] * 2), roots, sizes=1)
    for depth in range(3):
        offers = -rng.random((2, 70, 9), "f"), rng.integers(99, size=(2, 70, 9))
        tree = rk.grow_tree(tree, *map(rk.to_device, offers), depth)[0]
    tree.numpy()


PARTS = (pairs, growing)
