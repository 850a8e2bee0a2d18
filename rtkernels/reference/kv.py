"""The paged cache: slots, the stores and compaction."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ROPE_WIDTH = 64
LATENT_WIDTH = 512
KEY_WIDTH = 128
FP8_KEY_BYTES = KEY_WIDTH + 4
"""Its e4m3 values and its float32 scale."""

FP8_MAX = np.float32(448)

_PIECE = 8
"""Of a key or value: a kernel's thread holds so many numbers, and keeps or drops them together."""
_INT_MAX = np.iinfo(np.int32).max


def find_slots(block_table: Array, prefix_lens: Array, nodes: Array, page_size: int) -> Array:
    """The slots of tokens prefix_lens[b] + nodes[b, i], in int64. Where either is negative or there is no page, -1."""
    prefixes = prefix_lens[:, None].astype(np.int64)
    columns, offsets = np.divmod(prefixes + nodes, page_size)
    listed = (prefixes >= 0) & (nodes >= 0) & (columns < block_table.shape[1])
    pages = np.full(listed.shape, -1, np.int64)
    pages[listed] = block_table[np.nonzero(listed)[0], columns[listed]]
    return np.where(pages >= 0, pages * page_size + offsets, -1)


def tree_slots(depths: Array, sizes: Array, block_table: Array, prefix_lens: Array, page_size: int) -> list[Array]:
    """`sizes` is updated in place."""
    nodes, prefixes = np.arange(depths.shape[1]), prefix_lens[:, None].astype(np.int64)
    positions = np.where(prefixes < 0, 0, np.minimum(prefixes + depths, _INT_MAX))
    slots = find_slots(block_table, prefix_lens, np.where(nodes < sizes[:, None], nodes, -1), page_size)
    kept = np.logical_and.accumulate((slots >= 0) & (slots <= _INT_MAX), 1)
    sizes[...] = np.where(prefix_lens < 0, sizes, kept.sum(1))
    return [positions.astype(np.int32), np.where(kept, slots, -1).astype(np.int32)]


def trim_tree(
    tree: Sequence[Array], block_table: Array, prefix_lens: Array, page_size: int, max_position: int
) -> list[Array]:
    """`tree` holds the arrays of a Tree up to its sizes, which are updated in place."""
    tokens, parents, depths, scores, first_child, next_sibling, mask, sizes = tree
    nodes = np.arange(tokens.shape[1])
    positions, slots = tree_slots(depths, sizes.copy(), block_table, prefix_lens, page_size)
    fits = (slots >= 0) & (positions < max_position)
    kept = np.where(prefix_lens < 0, sizes, np.logical_and.accumulate(fits, 1).sum(1))
    cut = (sizes - kept).astype(np.int32)

    unused = (nodes >= np.maximum(kept, 1)[:, None]) & (nodes < sizes[:, None])
    for field, blank in ((tokens, 0), (parents, -1), (depths, 0), (scores, -np.inf), (mask, 0)):
        field[unused] = blank
    for links in (first_child, next_sibling):
        links[links >= kept[:, None]] = -1
    sizes[...] = kept
    return [cut]


@np.errstate(all="ignore")
def store_mla_kv(
    x: Array,
    weight: Array,
    cos_sin: Array,
    positions: Array,
    slots: Array,
    cache: Array,
    eps: float,
    interleaved: bool,
    cache_scale: float = 1.0,
) -> None:
    stored = slots >= 0
    rows = x[stored].astype(np.float32)
    latent = _rms_norm(rows[:, :LATENT_WIDTH], weight, eps)
    rope = _rotate(rows[:, LATENT_WIDTH:], cos_sin[positions[stored]], interleaved)
    rows = _to_cache(np.hstack([latent, rope]), cache, cache_scale)
    bad = ~np.isfinite(rows).all(1)
    rows[bad, :LATENT_WIDTH], rows[bad, LATENT_WIDTH:] = 0, np.nan
    cache[_tokens(cache, "rows", slots[stored])] = rows


@np.errstate(all="ignore")
def store_shared_kv(
    x: Array, weight: Array, cos_sin: Array, positions: Array, slots: Array, cache: Array, eps: float, interleaved: bool
) -> None:
    stored = slots >= 0
    rows = _rms_norm(x[stored].astype(np.float32), weight, eps)
    rows[:, -ROPE_WIDTH:] = _rotate(rows[:, -ROPE_WIDTH:], cos_sin[positions[stored]], interleaved)
    cache[_tokens(cache, "rows", slots[stored])] = rows.astype(cache.dtype)


@np.errstate(all="ignore")
def store_index_k(
    x: Array,
    weight: Array,
    cos_sin: Array,
    positions: Array,
    slots: Array,
    cache: Array,
    bias: Array | None,
    eps: float,
    interleaved: bool,
    hadamard: bool,
) -> None:
    stored = slots >= 0
    keys = x[stored].astype(np.float32)
    if bias is None:
        keys, turned = _rms_norm(keys, weight, eps), slice(KEY_WIDTH - ROPE_WIDTH, KEY_WIDTH)
    else:
        keys = _rms_norm(keys - keys.mean(1, keepdims=True), weight, eps) + bias.astype(np.float32)
        turned = slice(0, ROPE_WIDTH)
    keys[:, turned] = _rotate(keys[:, turned], cos_sin[positions[stored]], interleaved)
    if hadamard:
        keys = _hadamard(keys)
    if cache.dtype == np.uint8:
        cache[_tokens(cache, "index_fp8", slots[stored])] = _quantize(keys)
    else:
        cache[_tokens(cache, "rows", slots[stored])] = keys.astype(cache.dtype)


def read_index_keys(cache: Array, slots: Array) -> Array:
    """In float32."""
    if cache.dtype != np.uint8:
        return np.asarray(cache[_tokens(cache, "rows", slots)], np.float32)
    values, scales = map(np.ascontiguousarray, np.split(cache[_tokens(cache, "index_fp8", slots)], [KEY_WIDTH], 1))
    return np.asarray(values.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales.view(np.float32))


@np.errstate(all="ignore")
def store_kv(
    k: Array, v: Array, slots: Array, k_cache: Array, v_cache: Array, k_scale: float = 1.0, v_scale: float = 1.0
) -> None:
    """What isn't finite is stored as NaN in the key, which attention can hide, and never in the value."""
    stored = slots >= 0
    keys, values = _to_cache(k[stored], k_cache, k_scale), _to_cache(v[stored], v_cache, v_scale)
    bad_values = _in_bad_piece(values)
    keys[bad_values | _in_bad_piece(keys)], values[bad_values] = np.nan, 0
    tokens = _tokens(k_cache, "rows", slots[stored])
    k_cache[tokens], v_cache[tokens] = keys, values


def compact_kv(
    counts: Array, path: Array, block_table: Array, prefix_lens: Array, caches: Sequence[Array], layouts: Sequence[str]
) -> list[Array]:
    sources, targets = find_moves(counts, path, block_table, prefix_lens, page_size_of(caches[0].shape, layouts[0]))
    for cache, layout in zip(caches, layouts, strict=True):
        cache[_tokens(cache, layout, targets)] = cache[_tokens(cache, layout, sources)]
    new_lens = np.where(prefix_lens < 0, prefix_lens, prefix_lens.astype(np.int64) + counts)
    return [np.minimum(new_lens, _INT_MAX).astype(np.int32)]


def find_moves(counts: Array, path: Array, block_table: Array, prefix_lens: Array, page_size: int) -> list[Array]:
    """The source and target slots of all accepted tokens that have both."""
    steps = np.arange(path.shape[1])
    sources = find_slots(block_table, prefix_lens, path, page_size)
    targets = find_slots(block_table, prefix_lens, np.where(steps < counts[:, None], steps, -1), page_size)
    moved = (sources >= 0) & (targets >= 0)
    return [sources[moved], targets[moved]]


def page_size_of(shape: tuple[int, ...], layout: str) -> int:
    return shape[1] // FP8_KEY_BYTES if layout == "index_fp8" and len(shape) == 2 else shape[1]


def _tokens(cache: Array, layout: str, slots: Array) -> tuple[Array, ...]:
    """The index that picks these slots' tokens. An fp8 key comes as its values, then its scale's bytes."""
    page_size = page_size_of(cache.shape, layout)
    pages, offsets = np.divmod(slots, page_size)
    if layout == "rows":
        return pages, offsets
    values = offsets[:, None] * KEY_WIDTH + np.arange(KEY_WIDTH)
    scale = page_size * KEY_WIDTH + offsets[:, None] * 4 + np.arange(4)
    in_page = np.hstack([values, scale])
    return (pages[:, None], in_page) if cache.ndim == 2 else (pages[:, None], *np.divmod(in_page, FP8_KEY_BYTES))


@np.errstate(all="ignore")
def _to_cache(rows: Array, cache: Array, scale: float) -> Array:
    """An fp8 cache holds value / scale, saturated, and NaN for an infinity. Any other holds the value."""
    if cache.dtype == ml_dtypes.float8_e4m3fn:
        quotients = np.clip(rows.astype(np.float32) / np.float32(scale), -FP8_MAX, FP8_MAX)
        rows = np.where(np.isfinite(rows), quotients, np.nan)
    return rows.astype(cache.dtype, copy=False)


def _in_bad_piece(rows: Array) -> Array:
    finite = np.isfinite(rows).reshape(-1, _PIECE).all(1)
    return np.repeat(~finite, _PIECE).reshape(rows.shape)


def _rms_norm(rows: Array, weight: Array, eps: float) -> Array:
    normed: Array = rows / np.sqrt(np.mean(rows * rows, 1, keepdims=True) + np.float32(eps))
    return normed * weight.astype(np.float32)


def _rotate(rows: Array, cos_sin: Array, interleaved: bool) -> Array:
    cos, sin = np.hsplit(cos_sin, 2)
    first, second = np.s_[0::2, 1::2] if interleaved else np.s_[: ROPE_WIDTH // 2, ROPE_WIDTH // 2 :]
    rotated = np.empty_like(rows)
    rotated[:, first] = rows[:, first] * cos - rows[:, second] * sin
    rotated[:, second] = rows[:, second] * cos + rows[:, first] * sin
    return rotated


def _hadamard(keys: Array) -> Array:
    for bit in range(KEY_WIDTH.bit_length() - 1):
        pairs = keys.reshape(-1, 2, 1 << bit)
        keys = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1)
    return keys.reshape(-1, KEY_WIDTH) * np.float32(KEY_WIDTH**-0.5)


def _quantize(keys: Array) -> Array:
    scales = np.maximum(np.abs(keys).max(1, keepdims=True), np.float32(1e-4)) / FP8_MAX
    return np.hstack([(keys / scales).astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales.view(np.uint8)])
