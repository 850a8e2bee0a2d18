"""The shape of every attention kernel. cuda_src/attention/config.cuh takes these numbers, and checks them."""

import itertools
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import Serves, Variant
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.ops.results import MAX_DEPTH

FP8 = "float8_e4m3fn"
MLA_KEY_WIDTH, MLA_VALUE_WIDTH = 576, 512
KERNEL_WIDTHS = {64: 64, 96: 128, 128: 128, 256: 256, 512: 512}
"""By head size. Heads of 96 run as heads of 128 that end in zeros."""

SHORT_TILE_TOKENS = 64
NEAR_ROWS = 16
_NEAR_SHAPES = {64: (8, 32), 128: (8, 16), 256: (4, 16), 512: (2, 16), MLA_KEY_WIDTH: (4, 16)}
_HOPPER_NEAR_SHAPES = _NEAR_SHAPES | {128: (8, 32), 256: (8, 16), 512: (6, 16), MLA_KEY_WIDTH: (8, 16)}
"""By width: the warps, and the tokens in a tile. More of either is quicker, where there is shared memory for it."""
FAR_FROM = {64: 2048, 96: 2048, 128: 2048, 256: 1536, 512: 192, MLA_KEY_WIDTH: 192}
"""By head size, the position from which exact attention leaves a text's far tokens to the planned kernels. Like the
near kernel's shape, it decides the order of the sums."""

_KIB = 1024
_PORTABLE_BYTES = 99 * _KIB


class Tiling(NamedTuple):
    """What the schedule knows of a kernel."""

    name: str
    rows: int
    """Query rows that a block holds."""

    def __str__(self) -> str:
        return f"rtkernels::attention::{self.name}<{self.rows}>"


LATENT, GROUPED, WIDE = Tiling("Latent", 64), Tiling("Grouped", 128), Tiling("Grouped", 64)


class Config(NamedTuple):
    """The fields are in the order of the C++ template's parameters."""

    tiling: Tiling
    dtype: str
    cache_dtype: str
    width: int
    """Of a query and a key."""
    tile_tokens: int
    stages: int
    """Tiles in the ring in shared memory."""
    threads: int
    shared_bytes: int
    box_tokens: int = 0
    """The most tokens in one TMA box: a producer warp's share of a tile."""
    least_tma_page: int = 0
    """Smaller pages are gathered faster than TMA takes their boxes. 0 if all pages are gathered."""
    strands: bool = True

    def __str__(self) -> str:
        types = HALF_TYPES | {FP8: "rtkernels::fp8"}
        tiling = f"rtkernels::attention::WithStrands<{self.tiling}>" if self.strands else self.tiling
        arguments = (tiling, types[self.dtype], types[self.cache_dtype], *self[3:-1])
        return f"rtkernels::attention::Config<{', '.join(map(str, arguments))}>"

    def variant(self, kernel: str) -> Variant:
        only_arch = "sm_90a" if kernel.startswith("sm90") or self.shared_bytes > _PORTABLE_BYTES else None
        serves = Serves(self.dtype, self.width, self.cache_dtype == FP8)
        return Variant(
            f"attention/{kernel}.cuh", f"{kernel}<{self}>", self.threads, self.shared_bytes, only_arch, serves
        )


class Kernels(NamedTuple):
    """Those for one width and one pair of types."""

    portable: Variant
    merge: Variant
    value_width: int
    merge_blocks: int
    """For each split point."""
    portable_near: Variant
    hopper_near: Variant
    hopper: Variant | None = None
    """With none, Hopper runs the portable kernel."""
    exact_hopper: Variant | None = None
    hopper_config: Any = None
    short: Variant | None = None
    """Hopper's kernel for short block tables, if there is one."""


def _grouped(dtype: str, cache_dtype: str, width: int) -> Kernels:
    def config(tile_tokens: int, stages: int, threads: int, more_bytes: int) -> Config:
        ring_bytes = stages * tile_tokens * width * 2
        return Config(GROUPED, dtype, cache_dtype, width, tile_tokens, stages, threads, ring_bytes + more_bytes + _KIB)

    # A tile's scores must fit the registers beside the output, and in the portable kernel beside widening fp8 too.
    wide = width == 256
    notes_and_queries = 19 * _KIB + (GROUPED.rows * width * 2 if wide else 0)
    tokens = 32 if wide else 64 if (width, cache_dtype) == (128, FP8) else 128
    portable = config(tile_tokens=tokens, stages=GROUPED.rows // tokens + 2, threads=256, more_bytes=0)
    hopper = config(tile_tokens=64 if wide else 128, stages=4 if wide else 6, threads=384, more_bytes=notes_and_queries)
    kernels = _kernels("gqa_portable", portable, width)._replace(**_on_hopper("sm90_gqa", hopper, least_tma_page=16))
    values_queries_and_partials = (4 * SHORT_TILE_TOKENS + 2 * GROUPED.rows) * width * 2 + 64 * GROUPED.rows
    short = config(tile_tokens=SHORT_TILE_TOKENS, stages=4, threads=256, more_bytes=values_queries_and_partials)
    return (
        kernels
        if wide or cache_dtype == FP8
        else kernels._replace(short=short._replace(strands=False).variant("sm90_short_gqa"))
    )


def _latent(dtype: str, cache_dtype: str) -> Kernels:
    common = (LATENT, dtype, cache_dtype, MLA_KEY_WIDTH)
    portable = Config(*common, tile_tokens=32, stages=2, threads=256, shared_bytes=97 * _KIB)
    hopper = Config(*common, tile_tokens=32, stages=5, threads=512, shared_bytes=208 * _KIB)
    kernels = _kernels("wide_portable", portable, MLA_VALUE_WIDTH)
    return kernels._replace(**_on_hopper("sm90_mla", hopper, least_tma_page=8))


def _wide(dtype: str, cache_dtype: str, width: int) -> Kernels:
    portable = Config(WIDE, dtype, cache_dtype, width, tile_tokens=32, stages=2, threads=256, shared_bytes=89 * _KIB)
    return _kernels("wide_portable", portable, width)


def _on_hopper(name: str, config: Config, least_tma_page: int) -> dict[str, Any]:
    # An fp8 tile is always gathered, so that each thread can widen just what it copied.
    by_tma = config.cache_dtype != FP8
    config = config._replace(box_tokens=config.tile_tokens // 4, least_tma_page=least_tma_page * by_tma)
    plain = config._replace(strands=False)
    return {"hopper": plain.variant(name), "exact_hopper": config.variant(name), "hopper_config": plain}


def _kernels(name: str, portable: Config, value_width: int) -> Kernels:
    tiling, dtype = portable.tiling, portable.dtype
    merge_blocks, merge_threads = (2, 256) if value_width <= 128 else (4, 128)  # all are resident at once
    merge = Variant(
        "attention/merge_splits.cuh",
        f"merge_splits<{tiling}, {HALF_TYPES[dtype]}, {value_width}, {merge_threads}, {merge_blocks}>",
        merge_threads,
        serves=Serves(dtype, portable.width),
    )
    near = _near(portable, *_NEAR_SHAPES[portable.width]), _near(portable, *_HOPPER_NEAR_SHAPES[portable.width])
    return Kernels(portable.variant(name), merge, value_width, merge_blocks, *near)


def _near(portable: Config, warps: int, tokens: int) -> Variant:
    """Each warp has a tile of keys and one of values, which for MLA are the same, and all share one of queries."""
    stages = 1 if portable.tiling is LATENT else 2
    shared_bytes = (warps * stages * tokens + NEAR_ROWS) * portable.width * 2 + _KIB
    if portable.width <= (256 if shared_bytes > _PORTABLE_BYTES else 128):  # the recent tiles' results
        shared_bytes += (MAX_DEPTH // tokens + 1) * NEAR_ROWS * (2 * portable.width + 80) // _KIB * _KIB
    config = portable._replace(tile_tokens=tokens, stages=stages, threads=32 * warps, shared_bytes=shared_bytes)
    return config.variant("near")


_TYPES = [(dtype, cache_dtype) for dtype in HALF_TYPES for cache_dtype in (dtype, FP8)]

GROUPED_KERNELS = {
    (*types, size): (_wide if width > 256 else _grouped)(*types, width)
    for types, (size, width) in itertools.product(_TYPES, KERNEL_WIDTHS.items())
}
LATENT_KERNELS = {(*types, MLA_KEY_WIDTH): _latent(*types) for types in _TYPES}
"""Both by the queries' type, the cache's, and the head size."""
