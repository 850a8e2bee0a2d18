"""How an array lies in memory, apart from where."""

import functools
import math
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_e4m3fn")
import numpy as np

DType = np.dtype[Any]


class Layout:
    """Never changed. `layout_of` hands out one object for equal layouts, so that hashing one is cheap."""

    def __init__(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, ordinal: int, readonly: bool
    ) -> None:
        self.shape, self.dtype, self.readonly = shape, dtype, readonly
        self.strides = strides
        """In elements."""
        self.ordinal = ordinal
        """The GPU's number, or -1 for the host."""
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.dtype_name = _name_of(dtype)

    @functools.cached_property
    def contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.size == 0 or all(length == 1 or stride == dense for length, stride, dense in axes)

    @property
    def dense_rows(self) -> bool:
        return not self.shape or self.strides[-1] == 1 or self.shape[-1] == 1 or self.size == 0

    @property
    def overlaps_itself(self) -> bool:
        if self.strides == dense_strides(self.shape):
            return False
        reach = 0
        for stride, length in sorted((abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1):
            if stride <= reach:
                return self.size > 0
            reach += stride * (length - 1)
        return False

    @functools.cached_property
    def span(self) -> tuple[int, int]:
        """The byte offsets, from the first element, of the lowest byte and of one past the highest."""
        if self.size == 0:
            return 0, 0
        low, high = 0, 1
        for stride, length in zip(self.strides, self.shape, strict=True):
            if stride < 0:
                low += stride * (length - 1)
            else:
                high += stride * (length - 1)
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype_name} {list(self.shape)}"


@functools.cache
def _name_of(dtype: DType) -> str:
    return dtype.name  # which NumPy works out anew each time


CONSTANT = Layout((), (), np.dtype(np.int64), -1, True)
"""The layout of a Python integer that stands for an array. Its value goes where an address would."""


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    stride = 1
    for length in shape[::-1]:
        strides, stride = (stride, *strides), stride * length
    return strides


@functools.lru_cache(maxsize=16384)
def layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: DType, ordinal: int, readonly: bool = False
) -> Layout:
    return Layout(shape, dense_strides(shape) if strides is None else strides, dtype, ordinal, readonly)


def element_strides(byte_strides: tuple[int, ...] | None, dtype: DType) -> tuple[int, ...] | None:
    if byte_strides is None:
        return None
    if any(stride % dtype.itemsize for stride in byte_strides):
        raise ValueError(f"the strides {byte_strides} aren't whole {dtype.name} elements; pass a contiguous copy")
    return tuple(stride // dtype.itemsize for stride in byte_strides)


def as_dtype(dtype: Any) -> DType:
    """A NumPy type for a NumPy, ml_dtypes or torch type, or its name."""
    result: DType = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    if result.hasobject or result.kind in "SUMm" or not result.isnative:
        raise TypeError(f"the dtype {result} has no meaning on the GPU; use a native number type")
    return result
