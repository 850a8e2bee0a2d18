"""`linear` on any GPU. The kernel's order of sums is the same for every tile, so tiles are chosen for speed alone."""

from typing import NamedTuple

from rtkernels.dispatch.operation import Serves, Step, Variant
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.ops.layers.linear_product import MAX_PARTS, PLAIN, QUANTIZED, Format, Product, count_tiles, even_features
from rtkernels.runtime.device import Device

_FILE = "layers/linear_portable.cuh"
FACTORS = Struct(_FILE, "Factors<rtkernels::bf16>", x=ARRAY, weights=(ARRAY, MAX_PARTS))
_SUMS_FOR_A_ROW = 128
"""An SM works out about so many sums in the time that it takes to get one row of either factor from L2."""


class TileShape(NamedTuple):
    """LinearShape's parameters, in order."""

    rows: int
    tokens: int
    depth: int
    slots: int
    warp_rows: int
    warp_tokens: int
    format: Format = PLAIN

    def variant(self, dtype: str, file: str = _FILE, kernel: str = "linear_portable") -> Variant:
        threads = 64 * (self.rows // self.warp_rows) * (self.tokens // self.warp_tokens)
        slot_bytes = self.depth * (self.rows * self.format.bits // 8 + 2 * self.tokens)
        shared = max(self.slots * slot_bytes, 4 * self.tokens * (self.rows + 4))
        numbers = ", ".join(str(one).lower() for one in (*self[:-1], *self.format))
        entry = f"{kernel}<{HALF_TYPES[dtype]}, rtkernels::layers::LinearShape<{numbers}>, {shared}>"
        return Variant(file, entry, threads, shared, serves=Serves(dtype))


SHAPES = (
    TileShape(32, 16, 128, 8, 16, 16),
    TileShape(32, 32, 128, 6, 16, 32),
    TileShape(48, 64, 64, 7, 48, 32),
    TileShape(64, 64, 64, 6, 32, 32),
    TileShape(128, 128, 64, 3, 64, 64),
)
_PACKED_SHAPES = {
    8: ((32, 8, 128, 12, 16, 8), (32, 32, 128, 8, 16, 32), (64, 64, 128, 4, 16, 64), (128, 64, 128, 3, 32, 64)),
    4: ((32, 8, 256, 12, 16, 8), (32, 32, 256, 4, 16, 32), (128, 32, 256, 3, 32, 32)),
}
QUANTIZED_SHAPES = {one: [TileShape(*sizes, one) for sizes in _PACKED_SHAPES[one.bits]] for one in QUANTIZED}
"""Both from small to large. A warp takes all of a tile's tokens, so that no weight is dequantised twice."""
VARIANTS = {
    (dtype, shape): shape.variant(dtype)
    for dtype in HALF_TYPES
    for shapes in (SHAPES, *QUANTIZED_SHAPES.values())
    for shape in shapes
    if (dtype, shape.format.bits, shape.rows) != ("float16", 8, 128)  # which would spill registers
}


class Tiling(NamedTuple):
    shape: TileShape
    features: int
    """In a tile. They may leave some of its rows empty."""
    blocks: int
    cost: float
    """The busiest SM's time, in rows from L2."""

    @classmethod
    def even(cls, shape: TileShape, product: Product, sms: int) -> "Tiling":
        """As few blocks for each SM as the shape allows, and those as small as they can be."""
        widths, most, token_tiles = product.widths, shape.rows // product.halves, -(-product.tokens // shape.tokens)
        waves = -(-count_tiles(widths, most) * token_tiles // sms)
        features = even_features(widths, waves * sms // token_tiles, most)
        loaded = features * product.halves * shape.format.bits / 16 + min(shape.tokens, product.tokens)
        cost = waves * (loaded + shape.rows * shape.tokens / _SUMS_FOR_A_ROW)
        return cls(shape, features, count_tiles(widths, features) * token_tiles, cost)

    @classmethod
    def choose(cls, product: Product, sms: int) -> "Tiling":
        """No tile is larger than the first that holds all tokens: DRAM sets the pace there, and wants a long ring."""
        shapes = [one for one in QUANTIZED_SHAPES.get(product.format, SHAPES) if (product.dtype, one) in VARIANTS]
        last = next((index for index, shape in enumerate(shapes) if shape.tokens >= product.tokens), len(shapes))
        tilings = (cls.even(shape, product, sms) for shape in shapes[: last + 1])
        return min(tilings, key=lambda tiling: tiling.cost)


def variants(*formats: Format) -> list[Variant]:
    return [variant for (_, shape), variant in VARIANTS.items() if shape.format in formats]


def step(product: Product, device: Device) -> Step:
    tiling = Tiling.choose(product, device.sm_count)
    arguments = product.arguments(tiling.features), FACTORS(x=product.x, weights=product.weights), product.quantization
    return Step(VARIANTS[product.dtype, tiling.shape], tiling.blocks, arguments)
