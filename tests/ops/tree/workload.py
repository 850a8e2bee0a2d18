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


PARTS = (pairs,)
