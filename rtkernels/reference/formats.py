"""Other engines' layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def dense_mask(mask: Array, prefix: int = 0, window: int | None = None) -> Array:
    """[..., N, prefix + N]."""
    node = np.arange(mask.shape[-2], dtype=np.uint32)
    seen = (mask[..., node // 32] >> node % 32 & 1).astype(bool)
    sees = np.concatenate([np.ones((*seen.shape[:-1], prefix), bool), seen], -1)
    if window is not None:  # the tokens that a node sees have consecutive positions, so it keeps the last `window`
        sees &= np.cumsum(sees[..., ::-1], -1)[..., ::-1] <= window
    return sees


def to_sglang(
    depths: Array, first_child: Array, next_sibling: Array, mask: Array, prefix_lens: Array, full: bool
) -> list[Array]:
    prefixes = prefix_lens.astype(np.int64)[:, None]
    blocks = [dense_mask(bits, max(prefix, 0) * full).ravel() for bits, prefix in zip(mask, prefix_lens, strict=True)]
    return [
        np.where(prefixes < 0, 0, prefixes + depths).ravel(),
        np.arange(depths.size, dtype=np.int64).reshape(depths.shape),
        first_child.astype(np.int64),
        next_sibling.astype(np.int64),
        np.concatenate([np.zeros(0, bool), *blocks]),
    ]


def accepted_to_sglang(counts: Array, path: Array, tokens: Array, nodes: int) -> list[Array]:
    visited = np.arange(path.shape[1]) < counts[:, None]
    accept_index = np.where(visited, path + nodes * np.arange(len(path))[:, None], -1).astype(np.int32)
    predicts = np.zeros(len(path) * nodes, np.int32)
    predicts[accept_index[visited]] = tokens[visited]
    return [predicts, accept_index, counts - 1]


def shape_of_mask(mask: Array) -> tuple[Array, Array]:
    """The parents and the sizes."""
    sees = mask != 0
    parents = np.where(np.tril(sees, -1), np.arange(mask.shape[-1]), -1).max(-1)
    return parents, 1 + np.diagonal(sees, axis1=-2, axis2=-1)[..., 1:].sum(-1)
