"""`linear` on Hopper: one kernel streams the weights past few tokens, and another gives the same bits for many."""

from collections.abc import Sequence
from typing import NamedTuple

from rtkernels.dispatch.operation import Call, Operand, Serves, Step, TensorMap, Variant
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, aligned, view
from rtkernels.ops.layers.base import PIECE
from rtkernels.ops.layers.linear_product import MAX_PARTS, PLAIN, QUANTIZED, Format, Product, count_tiles, even_features
from rtkernels.runtime.device import Device, get_device

_FILE, _BATCH_FILE = "layers/sm90_linear.cuh", "layers/sm90_batch_linear.cuh"
_DEPTH, _RING_BYTES = 64, 224 << 10
_STREAMING_ROWS = {PLAIN: {32: (128, 192), 64: (128, 192), 128: (128, 192), 256: (128,)}} | {
    one: {16: (128, 192), 64: (128, 192), 128: (128,)} for one in QUANTIZED
}
"""The streaming kernel's buckets of tokens, and the rows of weights in their tiles."""
_MOST_STREAMED = {1: 128, 2: 128, 3: 256}
"""Tokens, by shares. A weight of three has too few rows for the batch kernel to fill the GPU any sooner."""
_AHEAD_BYTES = 12 << 20
"""About what DRAM can deliver between one product's last load and the next one's first."""
_BATCH_TOKENS, _MOST_SHARED_ROWS = 128, 208
"""As in sm90_batch_linear.cuh."""
_BATCH_COSTS = {(256, 2): 70, (208, 2): 58, (128, 2): 41, (256, 1): 87, (208, 1): 75, (128, 1): 56}
"""The relative time of a tile, by its rows of weights and the blocks that share them."""


def _variant(dtype: str, format: Format, tokens: int, rows: int) -> Variant:
    slot_bytes, sums_bytes = 2 * _DEPTH * (rows + tokens * 16 // format.bits), 4 * tokens * (rows + 4)
    slots = _RING_BYTES // slot_bytes
    shared = max(slots * slot_bytes, sums_bytes) + 1024
    weights = f"rtkernels::layers::Format<{format.bits}, {str(format.zero_points).lower()}>"
    entry = f"sm90_linear<{HALF_TYPES[dtype]}, {weights}, {tokens}, {rows // 64}, {slots}, {shared}>"
    return Variant(_FILE, entry, 2 * rows + 32, shared, "sm_90a", Serves(dtype))


def _batch_variant(dtype: str, rows: int) -> Variant:
    slot_bytes = 2 * _DEPTH * (rows + _BATCH_TOKENS)
    slots = _RING_BYTES // slot_bytes
    shared = slots * slot_bytes + 1024
    entry = f"sm90_batch_linear<{HALF_TYPES[dtype]}, {rows}, {slots}, {shared}>"
    return Variant(_BATCH_FILE, entry, 384, shared, "sm_90a", Serves(dtype))


_STREAMING = {
    (dtype, format, tokens, rows): _variant(dtype, format, tokens, rows)
    for dtype in HALF_TYPES
    for format, buckets in _STREAMING_ROWS.items()
    for tokens, heights in buckets.items()
    for rows in heights
}
BATCH_VARIANTS = {(dtype, rows): _batch_variant(dtype, rows) for dtype in HALF_TYPES for rows, _ in _BATCH_COSTS}
_COPY_FILE = "layers/sm90_quantized.cuh"
_COPY_FOR_INT4 = Variant(_COPY_FILE, "sm90_copy_for_int4<128>", 128, only_arch="sm_90a")
_COPY_FOR_FP8 = {
    dtype: Variant(_COPY_FILE, f"sm90_copy_for_fp8<{name}, 128, 16>", 128, 16, "sm_90a", Serves(dtype))
    for dtype, name in HALF_TYPES.items()
}

_AHEAD = Struct(_FILE, "Ahead", rows=("int32", MAX_PARTS), row_bytes="int32", arrays=(ARRAY, MAX_PARTS))
_BATCH_PLAN = Struct(_BATCH_FILE, "BatchPlan", shares="int32", ranks="int32", token_tiles="int32")


def variants(*formats: Format) -> list[Variant]:
    streaming = [variant for key, variant in _STREAMING.items() if key[1] in formats]
    return [*streaming, *(BATCH_VARIANTS.values() if PLAIN in formats else [_COPY_FOR_INT4, *_COPY_FOR_FP8.values()])]


def serves(product: Product) -> bool:
    """A step of fp8 has one scale."""
    return product.format.bits != 8 or product.group >= min(2 * _DEPTH, product.depth)


def steps(product: Product, next_weights: Sequence[Operand], device: Device, call: Call) -> list[Step]:
    """Where a stream can't hold clusters, the batch kernel takes few tokens too, so that no bit changes."""
    rows, moved = sum(product.widths) * product.halves, product.weights[0].shape[1]
    if product.format.bits < 16:
        copy, product = _copy_step(product, shares := count_shares(rows, moved, device), call)
        return [copy, _streaming_step(product, shares, next_weights, device)]
    shares = count_shares(rows, moved, get_device(device.ordinal))
    if product.tokens <= _MOST_STREAMED[shares] and shares <= device.max_cluster_blocks:
        return [_streaming_step(product, shares, next_weights, device)]
    return [_batch_step(product, shares, device)]


def _copy_step(product: Product, shares: int, call: Call) -> tuple[Step, Product]:
    """Also returns the product with that copy of x."""
    tokens, bits, pieces = product.tokens, product.format.bits, product.depth // PIECE
    depth = -(-product.weights[0].shape[1] // _DEPTH) * _DEPTH * 16 // bits
    x = call.scratch((tokens, depth), product.dtype)
    if bits == 4:
        blocks = -(-depth // (PIECE * _COPY_FOR_INT4.threads))
        return Step(_COPY_FOR_INT4, (tokens, blocks), (product.x, x, pieces)), product._replace(x=x)
    units = call.scratch((tokens, shares), "float32")
    return Step(_COPY_FOR_FP8[product.dtype], (tokens, shares), (product.x, x, pieces, units)), product._replace(
        x=x, units=units
    )


def count_shares(rows: int, depth: int, whole_device: Device) -> int:
    """Into how many k is split, so that tall tiles fill the GPU: each tile reads x again from L2.

    This decides the order of the sums. So it goes by the whole weight, however that is divided, and never by tokens.
    """
    steps, tall_tiles = -(-depth // _DEPTH), -(-rows // 128)
    return next((n for n in (3, 2) if n <= steps and n * tall_tiles <= whole_device.sms_for_clusters(n)), 1)


def _streaming_step(product: Product, shares: int, next_weights: Sequence[Operand], device: Device) -> Step:
    """One wave of clusters, whose blocks each take a share."""
    buckets = _STREAMING_ROWS[product.format]
    bucket = next((most for most in buckets if product.tokens <= most), max(buckets))
    heights, token_tiles = buckets[bucket], -(-product.tokens // bucket)
    clusters = max(device.sms_for_clusters(shares) // shares // token_tiles, 1)
    features = even_features(product.widths, clusters, heights[-1] // product.halves)
    rows, box_tokens = features * product.halves, min(-(-product.tokens // 8) * 8, bucket)
    maps = _maps(product, features, 1 if product.paired else product.halves, box_tokens)
    fetched = _rows_ahead(next_weights if token_tiles == 1 else ())
    ahead = _AHEAD(
        rows=[one.shape[0] for one in fetched],
        row_bytes=fetched[0].shape[1] if fetched else 0,
        arrays=fetched,
    )
    slot_bytes = 2 * _DEPTH * (rows + box_tokens * 16 // product.format.bits)
    return Step(
        _STREAMING[product.dtype, product.format, bucket, next(height for height in heights if rows <= height)],
        (shares, count_tiles(product.widths, features), token_tiles),
        (product.arguments(features), ahead, slot_bytes, *maps, product.quantization, product.units),
        shares if shares > 1 else None,
    )


class _BatchTiling(NamedTuple):
    rows: int
    ranks: int
    token_tiles: int
    blocks: int
    cost: int

    @classmethod
    def of(cls, product: Product, rows: int, ranks: int, device: Device) -> "_BatchTiling":
        token_tiles = -(-product.tokens // (_BATCH_TOKENS * ranks)) * ranks
        tiles = count_tiles(product.widths, rows // product.halves) * token_tiles
        blocks = min(tiles, device.sm_count // ranks * ranks)
        return cls(rows, ranks, token_tiles, blocks, -(-tiles // blocks) * _BATCH_COSTS[rows, ranks])


def _batch_step(product: Product, shares: int, device: Device) -> Step:
    tilings = (
        _BatchTiling.of(product, rows, ranks, device)
        for rows, ranks in _BATCH_COSTS
        if (shares == 1 or rows <= _MOST_SHARED_ROWS) and ranks <= device.sms_for_clusters(ranks)
    )
    rows, ranks, token_tiles, blocks, _ = min(tilings, key=lambda tiling: tiling.cost)
    plan = _BATCH_PLAN(shares=shares, ranks=ranks, token_tiles=token_tiles)
    arguments = (product.arguments(rows // product.halves), plan, *_maps(product, rows // 2, 1, _BATCH_TOKENS))
    return Step(BATCH_VARIANTS[product.dtype, rows], blocks, arguments, ranks if ranks > 1 else None)


def _rows_ahead(weights: Sequence[Operand]) -> list[Operand]:
    """As bytes. Spread evenly, they spare each of the next product's blocks a part of each load."""
    every = -(-sum(one.layout.nbytes for one in weights) // _AHEAD_BYTES)
    if every <= 1:  # its own rings take that before their wait
        return []

    def as_bytes(one: Operand) -> Operand:
        (rows, columns), size = one.shape, one.layout.dtype.itemsize
        return view(one, (-(-rows // every), columns * size), (every * one.layout.strides[0] * size, 1), "uint8")

    return [aligned(as_bytes(one), 16) for one in weights]


def _maps(product: Product, box_features: int, box_halves: int, box_tokens: int) -> list[TensorMap | None]:
    """For each of the MAX_PARTS arrays of the weight, and for x."""
    halves, x = 1 if product.paired else product.halves, product.x
    maps: list[TensorMap | None] = [None] * MAX_PARTS
    for part, weight in enumerate(product.weights):
        features, pitch = weight.shape[0] // halves, 2 * weight.layout.strides[0]
        shape, box = (weight.shape[1], features, halves, 1), (_DEPTH, box_features, box_halves, 1)
        maps[part] = TensorMap(weight, shape, (pitch, pitch * features, 0), box)
    shape, box = (product.depth, product.tokens, 1, 1), (_DEPTH, box_tokens, 1, 1)
    return [*maps, TensorMap(x, shape, (2 * x.layout.strides[0], 0, 0), box)]
