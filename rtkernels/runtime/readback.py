"""Planning the copy of a strided view to the host, so that it costs what the view holds and not what it spans."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.layout import Layout
from rtkernels.runtime.observers import Access
from rtkernels.runtime.stream import Stream

_MAX_PITCH = 2**31 - 1
_GAP_BYTES = 1 << 20
"""Gaps between the elements are copied too where that is faster, up to this much and three times the view's size."""
# Rough costs, in the time of copying one byte.
_CALL_COST = 100_000
_ROW_COST = 100


class _Axis(NamedTuple):
    length: int
    step: int
    """In bytes, and positive."""
    numbers: tuple[int, ...]
    """The view's axes that it is made of, where several follow each other with no gap."""


_ONE_ROW = _Axis(1, 0, ())


class _Split(NamedTuple):
    """A row is all the bytes that the `inner` axes span. One copy takes the `rows`, for each index of the `outer`."""

    inner: list[_Axis]
    rows: _Axis
    outer: list[_Axis]
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(axis.length for axis in (self.rows, *self.outer)) * self.row_bytes

    @property
    def cost(self) -> int:
        calls = math.prod(axis.length for axis in self.outer)
        return calls * (_CALL_COST + self.rows.length * _ROW_COST) + self.nbytes


class Readback:
    """The work of `DeviceArray.numpy`."""

    name = "numpy"

    def __init__(self, source: Access) -> None:
        self._source, layout = source, source.layout
        if layout.contiguous:
            self._split = _Split([], _ONE_ROW, [], layout.nbytes)
        else:
            affordable = (split for split in _splits(layout) if split.nbytes <= 4 * layout.nbytes + _GAP_BYTES)
            self._split = min(affordable, key=lambda split: split.cost)
        self._bytes = np.empty(self._split.nbytes, np.uint8)

    def issue(self, stream: Stream) -> None:
        _, rows, outer, row_bytes = self._split
        lowest = self._source.ptr + self._source.layout.span[0]
        offsets = itertools.product(*(range(0, axis.length * axis.step, axis.step) for axis in outer))
        targets = itertools.count(self._bytes.ctypes.data, rows.length * row_bytes)
        with stream._device:
            for offset, target in zip(offsets, targets, strict=False):
                if rows is _ONE_ROW:
                    call(cu.cuMemcpyDtoHAsync, target, lowest + sum(offset), row_bytes, stream._raw)
                    continue
                copy = cu.CUDA_MEMCPY2D()
                copy.srcMemoryType, copy.srcDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, lowest + sum(offset)
                copy.dstMemoryType, copy.dstHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, target
                copy.srcPitch, copy.dstPitch = rows.step, row_bytes
                copy.WidthInBytes, copy.Height = row_bytes, rows.length
                call(cu.cuMemcpy2DAsync, copy, stream._raw)

    def accesses(self) -> list[Access]:
        return [self._source]

    def result(self) -> NDArray[Any]:
        """Picks the view's elements out of what was copied."""
        layout, (inner, rows, outer, pitch) = self._source.layout, self._split
        if layout.contiguous:
            return self._bytes.view(layout.dtype).reshape(layout.shape)
        on_host = list(inner)
        for axis in (rows, *reversed(outer)):
            on_host.append(axis._replace(step=pitch))
            pitch *= axis.length
        strides = [0] * len(layout.shape)
        for _, step, numbers in on_host:
            for number in numbers:
                strides[number] = step if layout.strides[number] > 0 else -step
                step *= layout.shape[number]
        first = sum(-stride * (length - 1) for stride, length in zip(strides, layout.shape, strict=True) if stride < 0)
        return np.ndarray(layout.shape, layout.dtype, self._bytes, first, strides).copy()


def _splits(layout: Layout) -> Iterator[_Split]:
    """From rows of one element to one row of the whole span."""
    axes: list[_Axis] = []
    for stride, number in sorted((abs(stride), number) for number, stride in enumerate(layout.strides)):
        length, step = layout.shape[number], stride * layout.dtype.itemsize
        if length == 1 or step == 0:
            continue
        if axes and axes[-1].length * axes[-1].step == step:
            axes[-1] = _Axis(axes[-1].length * length, axes[-1].step, (*axes[-1].numbers, number))
        else:
            axes.append(_Axis(length, step, (number,)))
    for cut in range(len(axes) + 1):
        row_bytes = layout.dtype.itemsize + sum((axis.length - 1) * axis.step for axis in axes[:cut])
        rows = max((axis for axis in axes[cut:] if row_bytes <= axis.step <= _MAX_PITCH), default=_ONE_ROW)
        yield _Split(axes[:cut], rows, [axis for axis in reversed(axes[cut:]) if axis is not rows], row_bytes)
