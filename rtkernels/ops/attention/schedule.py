"""The host's half of the split-KV schedule: the grid. cuda_src/attention/schedule.cuh is the device's half."""

import functools
import math
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import Call, Operand, Shape, integer
from rtkernels.dispatch.structs import ARRAY, INDICES, Filled, Struct
from rtkernels.ops.attention.config import GROUPED, LATENT, NEAR_ROWS, SHORT_TILE_TOKENS, WIDE, Tiling
from rtkernels.runtime.device import Device

MAX_LATENT_HEADS, MAX_GROUPED_HEADS = 128, 1024
MAX_TOKENS = 1 << 30
MAX_SPLITS = 255
"""A plan has room for this many, so that its shape is the same on every GPU."""

_BUSY_ENOUGH = 0.95
_MOST_SHORT_TILES = {8: 11, 6: 11, 4: 14, 3: 14, 2: 20, 1: 20}
"""For one block, by the blocks in a cluster. Past this, the planned kernel's faster loop repays its fixed cost."""
_MOST_FULL_TILES = 6
"""The same, where a KV head has rows for both warpgroups, so that arithmetic and not memory sets the pace."""

_DIVISOR = Struct("attention/mask.cuh", "Divisor", value="int32", multiplier="uint32", shift="uint32")
_MASK = Struct(
    "attention/mask.cuh",
    f"Mask<{GROUPED}>",
    tree=ARRAY,
    words="int32",
    window="int32",
    chunk=_DIVISOR,
    lookahead="int32",
    first_far="int32",
)
BATCH = Struct(
    "attention/schedule.cuh",
    f"Batch<{GROUPED}>",
    prefix_lens=INDICES,
    sizes=INDICES,
    mask=_MASK,
    requests="int32",
    nodes="int32",
    kv_heads="int32",
    group=_DIVISOR,
    tiles_per_head=_DIVISOR,
    units_per_request=_DIVISOR,
    capacity="int32",
    unit_blocks="int32",
    splits="int32",
    whole_units="int32",
    log_strands="int32",
)


class Heads(NamedTuple):
    """A layer's heads, which decide its tiling."""

    query: int
    kv: int | None
    """None for MLA."""
    size: int = 0
    """All up to 256 are tiled alike."""

    @classmethod
    def of(cls, q_shape: Shape, cache_shape: Shape) -> "Heads":
        return cls(q_shape[-2], cache_shape[2] if len(cache_shape) == 4 else None, q_shape[-1])

    @property
    def group(self) -> int:
        return self.query // (self.kv or 1)

    @property
    def tiling(self) -> Tiling:
        return LATENT if self.kv is None else WIDE if self.size > 256 else GROUPED

    def row_tiles(self, nodes: int) -> int:
        """Of one KV head."""
        return -(-nodes * self.group // self.tiling.rows)

    @property
    def strand_bits(self) -> int:
        """Exact attention's strands: enough for one request to keep half of a large GPU busy. They decide the order
        of the sums, so they go by nothing but the heads."""
        return (3 if self.query >= 64 else 4) if self.kv is None else min(max((64 // self.kv).bit_length() - 1, 1), 5)

    def near_grid(self, requests: int, nodes: int, sms: int) -> tuple[int, int]:
        """The rows of each block of the near kernel, and the blocks. A node costs a block a pass, but each block reads
        the tokens again."""
        sizes = range(self.group, NEAR_ROWS + 1, self.group) or [NEAR_ROWS]
        grids = [(rows, requests * (self.kv or 1) * -(-nodes * self.group // rows)) for rows in sizes]
        return next((grid for grid in grids if grid[1] <= sms), grids[-1])

    def __str__(self) -> str:
        return f"{self.query} heads " + ("of MLA" if self.kv is None else f"with kv_heads={self.kv}")


class Grid(NamedTuple):
    """The launch is (unit_blocks, splits) blocks, at most one for each SM."""

    unit_blocks: int
    """Neighbouring row tiles that make a work unit. Its blocks read the same tokens at the same time."""
    units_per_request: int
    splits: int
    """Equal shares of all the units' tokens."""
    strand_bits: int = 0
    whole_units: bool = False

    @classmethod
    def choose(cls, requests: int, nodes: int, heads: Heads, device: Device) -> "Grid":
        """The widest unit that keeps nearly all SMs busy, as each unit reads its tokens from DRAM once."""
        tiles_per_head, kv_heads = heads.row_tiles(nodes), heads.kv or 1
        tiles, sms = tiles_per_head * kv_heads, min(device.sm_count, MAX_SPLITS)
        # KV heads share no bytes, only DRAM pages. A wider unit would just have more idle blocks when trees are small.
        widest = min(tiles_per_head * max(kv_heads // tiles_per_head, 1), sms)
        grids = (cls(blocks, -(-tiles // blocks), sms // blocks) for blocks in range(widest, 0, -1))
        grid = next(grid for grid in grids if tiles * grid.splits >= _BUSY_ENOUGH * grid.units_per_request * sms)
        # Requests of like length are then split at their ends, or into equal pieces, which leaves less to merge.
        units = requests * grid.units_per_request
        fewer = range(grid.splits, math.ceil(_BUSY_ENOUGH * grid.units_per_request * sms / tiles) - 1, -1)
        return grid._replace(splits=next((n for n in fewer if n % units == 0 or units % n == 0), grid.splits))

    @classmethod
    def for_short(cls, requests: int, nodes: int, heads: Heads, tokens: int, device: Device) -> "Grid | None":
        """For the kernel that splits each row tile evenly among a cluster, if no block can get many of the `tokens`."""
        units, tiles = heads.row_tiles(nodes) * (heads.kv or 1), -(-tokens // SHORT_TILE_TOKENS)
        is_full = nodes * heads.group > heads.tiling.rows // 2
        for ranks, most_tiles in _MOST_SHORT_TILES.items():
            if requests * units * ranks <= device.sms_for_clusters(ranks) and ranks < 2 * tiles:
                return cls(1, units, ranks) if tiles <= ranks * (_MOST_FULL_TILES if is_full else most_tiles) else None
        return None

    def batch(self, call: Call, sizes: Operand | None, mask: Filled, nodes: int, heads: Heads, capacity: int) -> Filled:
        return BATCH(
            prefix_lens=call.prefix_lens,
            sizes=sizes,
            mask=mask,
            requests=call.batch,
            nodes=nodes,
            kv_heads=heads.kv or 1,
            group=_divisor(heads.group),
            tiles_per_head=_divisor(heads.row_tiles(nodes)),
            units_per_request=_divisor(self.units_per_request << self.strand_bits),
            capacity=min(capacity, MAX_TOKENS),
            unit_blocks=self.unit_blocks,
            splits=self.splits,
            whole_units=self.whole_units,
            log_strands=self.strand_bits,
        )


@functools.lru_cache(maxsize=1024)
def _divisor(value: int) -> Filled:
    shift = (value - 1).bit_length()
    return _DIVISOR(value=value, multiplier=-(-(1 << 31 + shift) // value), shift=shift)


def tree_mask(bits: Operand | None, nodes: int, window: int | None, chunked: bool = False, far_from: int = 0) -> Filled:
    return _MASK(tree=bits, words=-(-nodes // 32), **_sight(window, chunked), lookahead=0, first_far=far_from)


def block_mask(nodes: int, window: int | None, chunked: bool, causal: bool, far_from: int) -> Filled:
    lookahead = 0 if causal else min(window or nodes, nodes) - 1
    return _MASK(tree=None, words=0, **_sight(window, chunked), lookahead=lookahead, first_far=far_from)


def _sight(window: int | None, chunked: bool) -> dict[str, Any]:
    return {"window": 1, "chunk": _divisor(window)} if chunked else {"window": window or 0, "chunk": _divisor(1)}


def check_window(window: Any) -> int | None:
    return None if window is None else integer("window", window, 1, 2**31 - 1)
