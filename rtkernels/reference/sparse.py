"""Sparse attention: the entries that are pooled along each branch, those that each node is given, and their merge."""

import ml_dtypes
import numpy as np

from rtkernels.reference.kv import FP8_MAX, Array, find_slots, page_size_of, read_index_keys


@np.errstate(all="ignore")
def select_tokens(
    q: Array | None,
    weights: Array | None,
    cache: Array,
    block_table: Array,
    prefix_lens: Array,
    mask: Array | None,
    sizes: Array,
    nodes: int,
    k: int,
    page_stride: int | None,
    rate: int,
) -> list[Array]:
    page_size = page_size_of(cache.shape, "index_fp8" if cache.dtype == np.uint8 else "rows")
    if q is not None and cache.dtype == np.uint8:
        q = _rounded_to_fp8(q.astype(np.float32))
    slots, lasts = np.full((len(sizes), nodes, k), -1, np.int32), np.full((len(sizes), nodes), -1, np.int32)
    for b in np.flatnonzero(prefix_lens >= 0).tolist():
        (prefix, open_tokens), size = divmod(int(prefix_lens[b]), rate), min(int(sizes[b]), nodes)
        stored = _slots(block_table[b], np.arange(prefix + size), page_size)
        keys = None if q is None else read_index_keys(cache, stored.clip(0))
        for node in range(size):
            closing = _path(mask, b, node)[rate - 1 - open_tokens :: rate]
            seen = np.append(np.arange(prefix), prefix + (np.arange(len(closing)) if mask is None else closing))
            if q is not None and keys is not None and weights is not None:
                scores = (np.fmax(keys[seen] @ q[b, node].astype(np.float32).T, 0) * weights[b, node]).sum(1)
                seen = seen[np.sort(np.argsort(-scores, kind="stable")[:k])]
            pages, offsets = np.divmod(stored[seen[:k]], page_size)
            lasts[b, node], slots[b, node, : len(pages)] = len(pages) - 1, pages * (page_stride or page_size) + offsets
    return [slots, lasts]


@np.errstate(all="ignore")
def pool_entries(
    values: Array,
    gates: Array,
    bias: Array,
    block_table: Array,
    prefix_lens: Array,
    mask: Array | None,
    sizes: Array,
    nodes: int,
    entry_table: Array,
    entry_page_size: int,
    overlap: bool,
) -> list[Array]:
    rate, size, shape = len(bias), values.shape[2] >> overlap, (len(sizes), nodes)
    entries = np.zeros((*shape, size), values.dtype)
    positions, slots = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
    for b, node in np.ndindex(shape):
        prefix, path = int(prefix_lens[b]), _path(mask, b, node)
        if prefix < 0 or node >= sizes[b] or (end := prefix + len(path)) % rate:
            continue
        group = np.arange(max(end - (rate << overlap), 0), end)
        tokens = np.where(group < prefix, group, prefix + path[(group - prefix).clip(0)])
        pages, offsets = np.divmod(_slots(block_table[b], tokens, values.shape[1])[:, None], values.shape[1])
        columns = np.arange(size) + size * overlap * (group >= end - rate)[:, None]
        logits = gates[pages, offsets, columns].astype(np.float64) + bias[group[:, None] % rate, columns]
        shares = np.exp(logits - logits.max(0))
        entries[b, node] = (shares * values[pages, offsets, columns].astype(np.float64)).sum(0) / shares.sum(0)
        index = end // rate - 1 if mask is None else prefix // rate + node
        positions[b, node], slots[b, node] = end - rate, _slots(entry_table[b], np.array([index]), entry_page_size)[0]
    return [entries, positions, slots]


@np.errstate(all="ignore")
def merge_attention(o: Array, lse: Array, other_o: Array, other_lse: Array) -> Array:
    lead = np.where(lse == other_lse, 0, other_lse.astype(np.float64) - lse)[..., None]
    merged = o.astype(np.float64) / (1 + np.exp(lead)) + other_o.astype(np.float64) / (1 + np.exp(-lead))
    return np.asarray(merged.astype(o.dtype))


def _rounded_to_fp8(q: Array) -> Array:
    scales = 2 ** np.ceil(np.log2(np.maximum(np.abs(q).max(-1, keepdims=True), np.float32(1e-4)) / FP8_MAX))
    return np.asarray((q / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales)


def _path(mask: Array | None, b: int, node: int) -> Array:
    """From the root to the node. With no mask, the nodes are a chain."""
    path = np.arange(node + 1)
    return path if mask is None else path[mask[b, node, path // 32] >> path % 32 & 1 == 1]


def _slots(pages: Array, tokens: Array, page_size: int) -> Array:
    return np.asarray(find_slots(pages[None], np.zeros(1, int), tokens[None], page_size)[0])
