"""DLPack capsules for device memory, in both directions."""

import ctypes
from typing import Any

import numpy as np

from rtkernels.runtime.layout import Layout, layout_of

CUDA = 2
ON_GPU = (CUDA, 13)  # device memory, managed memory

_TYPES = {f"{kind}{bits}": (code, bits) for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)}
_TYPES |= {"float16": (2, 16), "float32": (2, 32), "float64": (2, 64), "bfloat16": (4, 16), "bool": (6, 8)}
_TYPES |= {"complex64": (5, 64), "complex128": (5, 128), "float8_e4m3fn": (10, 8), "float8_e5m2": (12, 8)}
_NAMES = {code: name for name, code in _TYPES.items()}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor begins."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Carrier(np.ndarray[Any, Any]):
    keeps: object


def export(ptr: int, layout: Layout, owner: object) -> Any:
    """A capsule that keeps `owner` alive.

    A deleter written in Python can't safely run at interpreter exit or while an exception is raised. So NumPy makes
    the capsule, for a one-byte array that holds `owner`, and we point its description at the device memory.
    """
    if layout.dtype_name not in _TYPES:
        raise BufferError(f"DLPack has no type for {layout.dtype}")
    vector = ctypes.c_int64 * len(layout.shape)
    shape, strides = vector(*layout.shape), vector(*layout.strides)
    carrier = _Carrier((), np.uint8)
    carrier.keeps = (owner, shape, strides)
    capsule = carrier.__dlpack__()
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.data, tensor.device_type, tensor.device_id = ptr, CUDA, layout.ordinal
    tensor.ndim, tensor.shape, tensor.strides = len(shape), shape, strides
    tensor.code, tensor.bits = _TYPES[layout.dtype_name]
    return capsule


def read(capsule: Any, readonly: bool) -> tuple[int, Layout]:
    """The capsule isn't consumed: its memory stays valid for as long as the caller holds it."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    name = _NAMES.get((tensor.code, tensor.bits))
    if name is None or tensor.lanes != 1:
        raise TypeError(f"the DLPack type (code {tensor.code}, {tensor.bits} bits) isn't supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    ordinal = tensor.device_id if tensor.device_type in ON_GPU else -1
    return (tensor.data or 0) + tensor.byte_offset, layout_of(shape, strides, np.dtype(name), ordinal, readonly)
