"""What the operations on logits share: how their kernels see rows, and temperatures."""

import dataclasses
import itertools
import math
import numbers
from typing import Any

import numpy as np

from rtkernels.dispatch.operation import Array, ArraySpec, Call, Operand, Shape, optional, refuse_where
from rtkernels.dispatch.structs import ARRAY, Filled, Struct
from rtkernels.reference.logits import MOST_TEMPERATURE
from rtkernels.runtime.layout import CONSTANT, layout_of

MAX_VOCAB = 1 << 30
PACK, TILE = 8, 1024
"""The tokens that a thread reads with one load, and that a warp reads in all."""

C_TYPES = {"float32": "float", "bfloat16": "rtkernels::bf16", "float16": "rtkernels::fp16"}
LOGITS = ArraySpec(tuple(C_TYPES))
TEMPERATURES = optional(ArraySpec(("float32",), per_request=True))

_DIVISOR = Struct("logits/rows.cuh", "Divisor", divisor="uint32", multiplier="uint32", shift="uint32")
_AXES = Struct("logits/rows.cuh", "Axes", middle=_DIVISOR, inner=_DIVISOR, tiles=_DIVISOR, rows="uint32", vocab="int32")
_TEMPERATURE = Struct("logits/rows.cuh", "Temperature", each=ARRAY, all="float32")

_TEMPERATURE_RANGE = "it should be from 0 to 1e30"


class Rows:
    """A call's logits as the kernels see them: [requests, middle, inner, vocab]."""

    def __init__(self, call: Call) -> None:
        *outer, self.vocab = call.logits.shape
        self._outer, self._request_axes = tuple(outer), len(call.batch_shape)
        *middle, inner = outer[self._request_axes :] or [1]
        self._shape = (call.batch, math.prod(middle), inner)
        self.count = math.prod(outer)
        self.tiles = -(-(self.vocab + PACK - 1) // TILE)  # they start at a 16-byte boundary, which may precede the row
        self.dtype = call.logits.layout.dtype.name
        if self.count * self.tiles >= 1 << 31:
            raise ValueError(f"logits has {self.count:,} rows; it should have at most {(1 << 31) // self.tiles - 1:,}")

    @property
    def axes(self) -> Filled:
        middle, inner, tiles = map(_divisor, (*self._shape[1:], self.tiles))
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
        if any(stride != length * step for (_, stride), (length, step) in itertools.pairwise(middle)):
            raise ValueError(
                f"{operand.name} has strides {layout.strides} (in elements), but axes 1 to {rank - 2} should be evenly "
                "spaced, as if they were one. Pass a contiguous copy, such as tensor.contiguous()"
            )
        strides = (axes[0][1] * self._request_axes, middle[-1][1], inner[1])
        last = () if "int64" in operand.spec.dtypes else (layout.shape[rank:] or (1,))  # Indices have three axes
        layout = layout_of(self._shape + last, strides + (1,) * len(last), layout.dtype, layout.ordinal)
        return dataclasses.replace(operand, layout=layout, spec=dataclasses.replace(operand.spec, batched=False))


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


def split_temperature(given: Any) -> tuple[Any, float | None]:
    """The input and the option that stand for it: an array and None, or None and the number."""
    if type(given) is not float:
        if given is None or isinstance(given, (bool, str)):
            raise TypeError(f"temperature is {given!r}; it should be a number, or an array of one a request")
        if not isinstance(given, (numbers.Real, np.generic)):
            return given, None
    number = float(given)
    if not 0 <= number <= 1e30:
        raise ValueError(f"temperature is {given}; {_TEMPERATURE_RANGE}")
    return None, number


def temperature_argument(call: Call, number: float | None) -> Filled:
    return _TEMPERATURE(each=call.temperature, all=-1 if number is None else number)


def check_temperatures(temperatures: Array | None) -> None:
    if temperatures is not None:
        good = (temperatures >= 0) & (temperatures <= MOST_TEMPERATURE)
        refuse_where("temperature", temperatures, ~good, _TEMPERATURE_RANGE)


def host_temperatures(logits: Array, temperatures: Array, number: float | None) -> Array:
    return temperatures if number is None else np.full(len(logits), number, np.float32)
