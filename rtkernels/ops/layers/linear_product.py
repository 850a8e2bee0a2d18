"""A checked call of `linear`, as each of its backends plans it. cuda_src/layers/linear.cuh is the kernels' side."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rtkernels.dispatch.operation import Operand
from rtkernels.dispatch.structs import ARRAY, Filled, Struct
from rtkernels.ops.layers.base import PIECE
from rtkernels.reference.layers import ACTIVATIONS

MAX_PARTS = 4

_NOT_GATED = -1
_ARGUMENTS = Struct(
    "layers/linear.cuh",
    "Linear<rtkernels::bf16>",
    first_tile=("int32", MAX_PARTS + 1),
    first_feature=("int32", MAX_PARTS + 1),
    **dict.fromkeys(("tokens", "depth", "tile_features", "activation", "paired", "constant"), "int32"),
    out=ARRAY,
    bias=(ARRAY, MAX_PARTS),
)


def count_tiles(widths: Sequence[int], features: int) -> int:
    """No tile spans two arrays."""
    return sum(-(-width // features) for width in widths)


def even_features(widths: Sequence[int], tiles: int, most: int) -> int:
    """The fewest features in a tile with which so many tiles are enough, or else `most`."""
    even, most = -(-sum(widths) // (tiles * PIECE)) * PIECE, min(most, max(widths))
    return next((features for features in range(even, most, PIECE) if count_tiles(widths, features) <= tiles), most)


class Format(NamedTuple):
    """Of a weight. Rows of fewer than 16 bits are seen as shorter rows of the activations' type."""

    bits: int
    zero_points: bool = False


PLAIN, QUANTIZED = Format(16), (Format(8), Format(4), Format(4, True))


class Product(NamedTuple):
    dtype: str
    x: Operand
    """[tokens, depth], as `out` is [tokens, features]."""
    weights: Sequence[Operand]
    biases: Sequence[Operand]
    out: Operand
    activation: str | None
    constant_weight: bool
    format: Format = PLAIN
    quantization: Filled | None = None
    group: int = 0
    """The weights of a row that share a scale."""
    units: Operand | None = None
    """Where x is scaled, what a 1 stands for in each share of each token."""

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def depth(self) -> int:
        return self.x.shape[1]

    @property
    def halves(self) -> int:
        """The rows of the weight that make one feature."""
        return 2 if self.activation else 1

    @property
    def paired(self) -> bool:
        return self.halves == len(self.weights) == 2

    @property
    def widths(self) -> list[int]:
        """The features of each array that has tiles of its own."""
        return [self.out.shape[1]] if self.activation else [one.shape[0] for one in self.weights]

    def arguments(self, tile_features: int) -> Filled:
        widths = self.widths
        return _ARGUMENTS(
            first_tile=[count_tiles(widths[:part], tile_features) for part in range(MAX_PARTS + 1)],
            first_feature=[0, *itertools.accumulate(widths)],
            tokens=self.tokens,
            depth=self.depth,
            tile_features=tile_features,
            activation=list(ACTIVATIONS).index(self.activation) if self.activation else _NOT_GATED,
            paired=self.paired,
            constant=self.constant_weight,
            out=self.out,
            bias=self.biases,
        )
