"""Workspace: scratch memory that the caller keeps from call to call."""

from typing import Any

from rtkernels.runtime import memory
from rtkernels.runtime.array import DeviceArray
from rtkernels.runtime.device import Device
from rtkernels.runtime.memory import Buffer

_ALIGNMENT = 16


class Workspace:
    """Scratch memory for one stream at a time. Its contents never matter.

    `Workspace()` grows as calls need, and `Workspace(buffer)` wraps a contiguous device array of fixed size.
    """

    def __init__(self, buffer: Any = None) -> None:
        self._fixed = buffer is not None
        self._buffers: list[Buffer] = []
        """The last is in use. The earlier ones are kept, as another library's graph may still replay into them."""
        self._ptr = self._nbytes = 0
        if buffer is not None:
            array = DeviceArray(buffer)
            array._require_writable("Workspace")
            if array.ptr % _ALIGNMENT:
                raise ValueError(f"buffer starts at {array.ptr:#x}; it should be aligned to {_ALIGNMENT} bytes")
            self._buffers, self._ptr, self._nbytes = [array._buffer], array.ptr, array.nbytes

    @property
    def nbytes(self) -> int:
        """Its present size. After eager calls of the largest shapes, this is what a fixed buffer needs."""
        return self._nbytes

    def __repr__(self) -> str:
        return f"<Workspace of {self._nbytes:,} bytes>"

    def _holds(self, nbytes: int, device: Device) -> bool:
        if self._buffers and self._buffers[-1].device is not device:
            raise ValueError(f"workspace is on {self._buffers[-1].device}, but the work is on {device}")
        if self._fixed and nbytes > self._nbytes:
            raise ValueError(f"workspace has {self._nbytes:,} bytes; this call needs {nbytes:,}")
        return nbytes <= self._nbytes

    def _grow(self, nbytes: int, device: Device) -> None:
        nbytes = max(nbytes, 2 * self._nbytes)  # which bounds all that is kept to twice the last
        self._buffers.append(memory.allocate(device, nbytes))
        self._ptr, self._nbytes = self._buffers[-1].ptr, nbytes
