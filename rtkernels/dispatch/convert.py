"""Turning whatever callers hold on the host into the NumPy arrays that an operation takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch.operation import Array, ArraySpec, Operation, Shape, refuse_where
from rtkernels.runtime.array import DeviceArray, is_device_array


def convert_all(operation: Operation, inputs: Sequence[Any]) -> list[Array]:
    return [_convert(*pair, value) for pair, value in zip(operation.inputs.items(), inputs, strict=True)]


def _convert(name: str, element: ArraySpec, value: Any) -> Array:
    """Nothing is lost but a float's precision. What can't be converted is left for the type check to name."""
    array = as_array(name, value)
    if element.written:
        if isinstance(value, list | tuple) or not array.flags.writeable:
            raise ValueError(f"{name} is updated in place, so it should be a writable array")
        return array
    wanted, given = np.dtype(element.dtypes[0]), array.dtype
    is_integer = given.kind in "iu" or array.size == 0
    if given == wanted:
        return array
    if wanted.kind not in "iu":
        if not (is_integer or "float" in given.name):
            raise TypeError(f"{name} is {given}; it should hold real numbers")
        if given.name not in element.dtypes and "float32" not in element.dtypes:
            return array
        with np.errstate(over="ignore"):
            return array.astype(given.name if given.name in element.dtypes else "float32", copy=False)
    if not is_integer:
        raise TypeError(f"{name} is {given}; it should hold integers")
    if given in element.dtypes and given.itemsize == wanted.itemsize:  # bits, which come signed or unsigned
        return array.view(wanted)
    limits = np.iinfo(wanted)
    if array.size and not limits.min <= array.min() <= array.max() <= limits.max:
        refuse_where(name, array, (array < limits.min) | (array > limits.max), f"it should fit {wanted}")
    return array.astype(wanted)


def shape_of(name: str, value: Any) -> Shape:
    """The shape of any argument, on the host or the device."""
    shape: Shape | None = getattr(value, "shape", None)
    if shape is None:
        return DeviceArray(value).shape if is_device_array(value) else as_array(name, value).shape
    return shape


def as_array(name: str, value: Any) -> Array:
    if value is None:
        raise TypeError(f"{name} is None; it should be an array")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        value = value.detach()
        if value.dtype == torch.bfloat16:
            return np.asarray(value.view(torch.int16)).view("bfloat16")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is no array of one shape: {error}") from None
