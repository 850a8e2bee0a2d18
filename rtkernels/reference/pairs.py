"""Building a tree from scores that depend on the previous candidate, one node at a time."""

import heapq

import numpy as np

from rtkernels.reference.tree import Array, _fields


def build_tree_from_pairs(
    log_probs: Array, token_ids: Array, root_tokens: Array, budgets: Array, budget: int
) -> list[Array]:
    trees = []
    for pairs, ids, root, asked in zip(log_probs, token_ids, root_tokens, budgets, strict=True):
        paths = _best_paths(np.minimum(pairs, 0), min(asked, budget))
        tokens = [ids[len(path) - 1, path[-1]] if path else root for _, path, _ in paths]
        trees.append((tokens, [parent for _, _, parent in paths], [0.0 - cost for cost, _, _ in paths]))
    return _fields(trees, budget + 1)


def _best_paths(log_probs: Array, budget: int) -> list[tuple[float, tuple[int, ...], int]]:
    """(negated score, candidates, parent node) in order, root first. A node's children enter the heap as it leaves."""
    heap: list[tuple[float, tuple[int, ...], int]] = [(0.0, (), -1)]
    paths: list[tuple[float, tuple[int, ...], int]] = []
    while heap and len(paths) <= budget:
        paths.append(heapq.heappop(heap))
        cost, path, _ = paths[-1]
        if len(path) < len(log_probs):
            for candidate, step in enumerate(log_probs[len(path), path[-1] if path else 0].tolist()):
                if step > -np.inf:
                    heapq.heappush(heap, (cost - step, (*path, candidate), len(paths) - 1))
    return paths
