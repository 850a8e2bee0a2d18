"""What the operations on logits share: how their kernels see rows, and temperatures."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array, ArraySpec, Call, Operand, Serves, Shape, Step, Variant, changed
from rtkernels.dispatch.structs import Filled, Struct
from rtkernels.ops.logits.per_request import FLOATS, PER_REQUEST, Setting, for_kernel
from rtkernels.runtime.layout import CONSTANT, layout_of

MAX_VOCAB = 1 << 30
PACK, TILE = 8, 1024
"""The tokens that a thread reads with one load, and that a warp reads in all."""

C_TYPES = {"float32": "float", "bfloat16": "rtkernels::bf16", "float16": "rtkernels::fp16"}
LOGITS = ArraySpec(tuple(C_TYPES))
TEMPERATURES = FLOATS

_DIVISOR = Struct("logits/rows.cuh", "Divisor", divisor="uint32", multiplier="uint32", shift="uint32")
_AXES = Struct("logits/rows.cuh", "Axes", middle=_DIVISOR, inner=_DIVISOR, tiles=_DIVISOR, rows="uint32", vocab="int32")
_TEMPERATURE_STRUCT = Struct("logits/rows.cuh", "Temperature", given=PER_REQUEST)
_TEMPERATURE = Setting("temperature", 0, 1e30)


class Rows:
    """A call's logits as the kernels see them: [requests, middle, inner, vocab]."""

    def __init__(self, call: Call) -> None:
        *outer, self.vocab = call.logits.shape
        self._outer, self._request_axes = tuple(outer), len(call.batch_shape)
        *middle, inner = outer[self._request_axes :] or [1]
        self._shape = (call.batch, math.prod(middle), inner)
        self.count = math.prod(outer)
        self.tiles = -(-(self.vocab + PACK - 1) // TILE)  # they start at a 16-byte boundary, which may precede the row
        self.dtype = call.logits.layout.dtype_name
        if self.count * self.tiles >= 1 << 31:
            raise ValueError(f"logits has {self.count:,} rows; it should have at most {(1 << 31) // self.tiles - 1:,}")

    @property
    def axes(self) -> Filled:
        return self.axes_with(self.tiles)

    def axes_with(self, parts: int) -> Filled:
        """For a kernel that cuts a row into this many, rather than into tiles."""
        middle, inner, tiles = map(_divisor, (*self._shape[1:], parts))
        return _AXES(middle=middle, inner=inner, tiles=tiles, rows=self.count, vocab=self.vocab)

    def view(self, operand: Operand) -> Operand:
        """An array that starts with the logits' outer axes, with those as the kernels' three."""
        layout, rank = operand.layout, len(self._outer)
        if layout is CONSTANT or not layout.shape:
            return operand
        if len(layout.shape) > 1 and not layout.dense_rows:
            return operand  # the plan refuses it
        axes = list(zip(layout.shape, layout.strides, strict=True))
        *middle, inner = axes[self._request_axes : rank] or [(1, 0)]
        middle = [axis for axis in middle if axis[0] > 1] or [(1, 0)]
        if middle[1:] and any(stride != length * step for (_, stride), (length, step) in itertools.pairwise(middle)):
            raise ValueError(
                f"{operand.name} has strides {layout.strides} (in elements), but axes 1 to {rank - 2} should be evenly "
                "spaced, as if they were one. Pass a contiguous copy, such as tensor.contiguous()"
            )
        strides = (axes[0][1] * self._request_axes, middle[-1][1], inner[1])
        last = () if "int64" in operand.spec.dtypes else (layout.shape[rank:] or (1,))  # Indices have three axes
        layout = layout_of(self._shape + last, strides + (1,) * len(last), layout.dtype, layout.ordinal)
        return operand.seen_as(layout, changed(operand.spec, batched=False))


@functools.lru_cache(maxsize=1024)
def _divisor(length: int) -> Filled:
    shift = (length - 1).bit_length()
    return _DIVISOR(divisor=length, multiplier=(1 << 32 + shift) // length - (1 << 32) + 1, shift=shift)


def split_vocab(call: Call) -> tuple[Shape, int]:
    """The logits' outer axes, of which the first is the request, and their last."""
    shape = call.logits.shape
    if not shape or not 1 <= shape[-1] <= MAX_VOCAB:
        raise ValueError(f"logits has shape {list(shape)}; it should be [..., V], with V from 1 to {MAX_VOCAB}")
    call.batch_shape = shape[:-1][:1]
    return shape[:-1], shape[-1]


def for_each_dtype(
    file: str, entry: str, threads: int, shared_bytes: int = 0, only_arch: str | None = None
) -> dict[str, Variant]:
    """A kernel's variants by the type of the logits. In `entry`, {T}, {threads} and {shared_bytes} are filled in."""
    sizes = {"threads": threads, "shared_bytes": shared_bytes}
    return {
        dtype: Variant(
            f"logits/{file}", entry.format(T=c_type, **sizes), threads, shared_bytes, only_arch, Serves(dtype)
        )
        for dtype, c_type in C_TYPES.items()
    }


def a_warp_each(variant: Variant, count: int, arguments: Sequence[Any]) -> Step:
    return Step(variant, -(-32 * count // variant.threads), arguments)


def split_temperature(given: Any) -> tuple[Any, float | None]:
    return _TEMPERATURE.split(given)


def temperature_argument(call: Call, number: float | None) -> Filled:
    return _TEMPERATURE_STRUCT(given=for_kernel(call.temperature, number))


def check_temperatures(temperatures: Array | None) -> None:
    _TEMPERATURE.check(temperatures)
