"""Building and walking trees, one node at a time."""

import enum
import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TOLERANCE = np.float32(1e-3)
"""A log-prob may be this far above zero, and then counts as zero."""


class TreeStatus(enum.IntFlag):
    """The bits of `Tree.status`. cuda_src/tree/tree.cuh has the same values."""

    NOT_A_NUMBER = 1
    POSITIVE = 2
    UNSORTED = 4
    BAD_COUNT = 8
    BAD_PARENT = 16
    TOO_DEEP = 32
    BAD_TOKEN = 64


def build_tree(log_probs: Array, token_ids: Array, root_tokens: Array, budgets: Array, budget: int) -> list[Array]:
    trees = []
    for rows, ids, root, asked in zip(log_probs, token_ids, root_tokens, budgets, strict=True):
        tokens, parents, scores = [root], [-1], [0.0]
        for score, ranks, parent in _best_paths(rows[:, :budget], min(asked, budget)):
            tokens.append(ids[len(ranks) - 1, ranks[-1]])
            parents.append(parent)
            scores.append(score)
        trees.append((tokens, parents, scores))
    return _fields(trees, budget + 1)


def tree_from_parents(tokens: Array, parents: Array, sizes: Array) -> list[Array]:
    trees = [(t[:size], p[:size], [0.0] * size) for t, p, size in zip(tokens, parents, sizes, strict=True)]
    return _fields(trees, tokens.shape[1])


def accept_tree(
    tokens: Array,
    parents: Array,
    sizes: Array,
    target_tokens: Array,
    max_tokens: Array,
    stop_tokens: Sequence[int],
    max_depth: int,
) -> list[Array]:
    counts, last_tokens = np.zeros(len(tokens), np.int32), tokens[:, 0].copy()
    path, emitted = (np.full((len(tokens), max_depth + 1), -1, np.int32) for _ in range(2))
    for b, size in enumerate(sizes):
        node = 0
        for j in range(min(max_tokens[b], max_depth + 1) if size else 0):
            token = target_tokens[b, node]
            counts[b], path[b, j], emitted[b, j], last_tokens[b] = j + 1, node, token, token
            (children,) = np.nonzero((parents[b, :size] == node) & (tokens[b, :size] == token))
            if token in stop_tokens or not children.size:
                break
            node = children[0]
    return [counts, path, emitted, last_tokens]


@np.errstate(all="ignore")
def grow_tree(
    tokens: Array, parents: Array, offering: Array, scores: Array, sizes: Array, log_probs: Array, token_ids: Array
) -> list[Array]:
    (batch, nodes, k), trees = log_probs.shape, []
    origins, sources = np.r_[:nodes, nodes + np.arange(nodes * k) // k], np.zeros((batch, nodes), np.int32)
    for b, size in enumerate(np.broadcast_to(sizes, batch)):
        offers = np.where(offering[b, :, None], scores[b, :, None] + np.minimum(log_probs[b], 0), -np.inf)
        all_scores = np.concatenate([scores[b], offers.ravel()])
        real = 1 + np.flatnonzero((all_scores[1:] > -np.inf) & (origins[1:] % nodes < size))
        kept = np.r_[0, np.sort(real[np.argsort(-all_scores[real], kind="stable")[: nodes - 1]])]
        sources[b, : len(kept)] = origins[kept]
        old_parents = np.r_[parents[b], origins[nodes:] - nodes][kept[1:]]
        its_tokens = np.r_[tokens[b], token_ids[b].ravel()][kept]
        trees.append((its_tokens, [-1, *np.searchsorted(kept, old_parents).tolist()], all_scores[kept]))
    return [*_fields(trees, nodes), sources]


def _best_paths(log_probs: Array, budget: int) -> list[tuple[float, tuple[int, ...], int]]:
    """(score, ranks, parent node) in order. A path enters the heap when its parent or elder sibling leaves it."""
    steps: list[list[float]] = np.minimum(log_probs, 0).tolist()
    heap: list[tuple[float, tuple[int, ...], int]] = []
    paths: list[tuple[float, tuple[int, ...], int]] = []

    def offer(parent: int, prefix: tuple[int, ...], rank: int) -> None:
        level = len(prefix)
        if level < len(steps) and rank < len(steps[level]) and steps[level][rank] > -np.inf:
            score = (paths[parent - 1][0] if parent else 0.0) + steps[level][rank]
            heapq.heappush(heap, (-score, (*prefix, rank), parent))

    offer(0, (), 0)
    while heap and len(paths) < budget:
        negated, ranks, parent = heapq.heappop(heap)
        paths.append((-negated, ranks, parent))
        offer(parent, ranks[:-1], ranks[-1] + 1)
        offer(len(paths), ranks, 0)
    return paths


def _fields(trees: Sequence[tuple[Any, Any, Any]], nodes: int) -> list[Array]:
    """Tree's arrays, from each request's tokens, parents and scores."""
    shape = (len(trees), nodes)
    tokens, depths = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    parents, first_child, next_sibling = (np.full(shape, -1, np.int32) for _ in range(3))
    scores = np.full(shape, -np.inf, np.float32)
    mask = np.zeros((*shape, -(-nodes // 32)), np.uint32)
    sizes, status = np.zeros(len(trees), np.int32), np.zeros(len(trees), np.int32)
    for b, (its_tokens, its_parents, its_scores) in enumerate(trees):
        size = sizes[b] = len(its_tokens)
        with np.errstate(over="ignore"):
            tokens[b, :size], parents[b, :size], scores[b, :size] = its_tokens, its_parents, its_scores
        mask[b, 0, 0] = 1
        for node, parent in enumerate(its_parents[1:], 1):
            depths[b, node] = depths[b, parent] + 1
            mask[b, node] = mask[b, parent]
            mask[b, node, node // 32] |= 1 << node % 32
        for node in range(size - 1, 0, -1):
            next_sibling[b, node] = first_child[b, its_parents[node]]
            first_child[b, its_parents[node]] = node
    return [tokens, parents, depths, scores, first_child, next_sibling, mask, sizes, status]
