"""Quantised weights as operations take them. cuda_src/layers/quantized.cuh is the kernels' side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import ArraySpec, Operand
from rtkernels.dispatch.structs import ARRAY, Filled, Struct
from rtkernels.ops.kv.layouts import FP8, HALF_TYPES, view
from rtkernels.ops.layers.linear_product import MAX_PARTS, Format
from rtkernels.reference.layers import block_bits

UNIT = 32
"""K and a group are multiples of this."""
BITS = {FP8: 8, "int32": 4}
"""By the type of the array that holds them."""
PACKED = ArraySpec(tuple(BITS), batched=False, alignment=16)
SCALES = ArraySpec((*HALF_TYPES, "float32"), batched=False, optional=True)
ZERO_POINTS = ArraySpec(("int32",), batched=False, optional=True)

_QUANTIZATION = Struct(
    "layers/quantized.cuh",
    "Quantization",
    scales=(ARRAY, MAX_PARTS),
    zero_points=(ARRAY, MAX_PARTS),
    row_bits=("int32", MAX_PARTS),
    **dict.fromkeys(("group_bits", "last_group", "is_float"), "int32"),
)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight [N, K] as checkpoints store it, with K a multiple of 32. For `experts`, each array is [E, ...].

    fp8: `values` is float8_e4m3fn [N, K], and a weight is its value times its scale. `scales` has one for each block:
    [1, 1] for the whole tensor, [N, 1] by channel, or for example [ceil(N / 128), ceil(K / 128)]. It is float32, or of
    the activations' type.

    int4: `values` is int32 [N, K / 8], eight numbers from 0 to 15 in each word, the first in its low bits. A weight is
    (number - zero point) * scale. `scales` is [N, K / group], of the activations' type. `zero_points` is int32
    [N / 8, K / group], with eight rows' in each word, or None where all are 8.

    The sides of a block or a group are powers of two, and at least 32 along K, unless it is the only one.
    """

    values: Any
    scales: Any
    zero_points: Any = None


def arrays_of(weight: Any) -> tuple[Any, Any, Any]:
    return (weight.values, weight.scales, weight.zero_points) if isinstance(weight, Quantized) else (weight, None, None)


class Weight(NamedTuple):
    """One of a call's weights, [N, ...] or [E, N, ...]. A 16-bit one has no scales."""

    values: Operand
    scales: Operand | None
    zero_points: Operand | None

    @property
    def bits(self) -> int:
        return BITS.get(self.values.layout.dtype_name, 16)

    @property
    def format(self) -> Format:
        return Format(self.bits, self.zero_points is not None)

    @property
    def depth(self) -> int:
        return self.values.shape[-1] * (8 if self.bits == 4 else 1)

    @property
    def group_bits(self) -> int:
        assert self.scales
        return block_bits(self.depth, self.scales.shape[-1])

    def check_format(self, x: Operand) -> None:
        (values, scales, zero_points), is_int4 = self, self.bits == 4
        if (scales is None) != (self.bits == 16):
            raise TypeError(
                f"{values.name} is {values.layout.dtype}; just {FP8} and int32 come with scales, as Quantized"
            )
        if scales is None:
            return values.expect_dtype_of(x)
        *outer, rows, _ = values.shape
        if self.depth % UNIT:
            raise ValueError(f"{values.name} has rows of {self.depth} weights; that should be a multiple of {UNIT}")
        if is_int4 or scales.layout.dtype_name != "float32":
            scales.expect_dtype_of(x)
        if not (
            len(scales.shape) == len(values.shape)
            and scales.shape[:-2] == tuple(outer)
            and (scales.shape[-2] == rows or (not is_int4 and _are_blocks(rows, scales.shape[-2], 1)))
            and _are_blocks(self.depth, scales.shape[-1], UNIT)
        ):
            raise ValueError(
                f"{scales.name} has shape {list(scales.shape)}; it should have a scale for each "
                f"{'group' if is_int4 else 'block'} of a {[*outer, rows, self.depth]} weight, as Quantized describes"
            )
        if zero_points is not None:
            if not is_int4:
                raise TypeError(f"{zero_points.name} is given, but only int4 has them")
            zero_points.expect((*outer, rows // 8, scales.shape[-1]), "eight rows' in each word")

    def as_moved(self, dtype: str) -> Operand:
        """As rows of 16-bit items. The rows come first, and then any experts."""
        return _in_halves(self.values, dtype)


def _are_blocks(length: int, count: int, least: int) -> bool:
    return count == 1 or any(count == -(-length // (least << bits)) for bits in range(21))


def _in_halves(operand: Operand, dtype: str) -> Operand:
    operand.expect_dense_rows()
    size, (*outer, columns) = operand.layout.dtype.itemsize, operand.shape
    strides = [stride * size for stride in operand.layout.strides[-2::-1]]
    if any(stride % 2 for stride in strides):
        raise ValueError(f"{operand.name} has strides {operand.layout.strides}; pass a contiguous copy")
    halves = view(operand, (*outer[::-1], columns * size // 2), (*(stride // 2 for stride in strides), 1), dtype)
    return halves.seen_as(spec=halves.spec._replace(alignment=operand.spec.alignment))


def _rows_first(operand: Operand) -> Operand:
    shape, strides = operand.shape, operand.layout.strides
    return view(operand, (*shape[-2::-1], shape[-1]), (*strides[-2::-1], strides[-1]))


def quantization(weights: Sequence[Weight]) -> Filled | None:
    """The kernels' argument, for weights of one format."""
    scales = [one.scales for one in weights if one.scales]
    if not scales:
        return None
    return _QUANTIZATION(
        scales=[_in_halves(one, "uint16") for one in scales],
        zero_points=[_rows_first(one.zero_points) for one in weights if one.zero_points],
        row_bits=[block_bits(one.values.shape[-2], its.shape[-2]) for one, its in zip(weights, scales, strict=True)],
        group_bits=weights[0].group_bits,
        last_group=scales[0].shape[-1] - 1,
        is_float=scales[0].layout.dtype_name == "float32",
    )
