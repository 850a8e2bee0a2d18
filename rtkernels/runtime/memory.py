"""Stream-ordered device memory, and pinned host memory for staging."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtkernels.errors import CaptureError, OutOfMemoryError
from rtkernels.runtime import cleanup
from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call, cu, relaxed_capture_mode
from rtkernels.runtime.frameworks import Framework
from rtkernels.runtime.observers import observers
from rtkernels.runtime.stream import Event, Stream, private_stream

_POOL_KEEPS_BYTES = 256 << 20
_PINNED_KEEPS_BYTES = 64 << 20
_MAX_TRACKED_STREAMS = 16


class Buffer:
    """A block of device memory, and the streams that have used it.

    It is ours to free, or it belongs to `owner`, an array of `framework`. Either way it is given up only after
    those streams' work.
    """

    __slots__ = (
        "__weakref__",
        "device",
        "framework",
        "guard",
        "last_reader",
        "last_writer",
        "nbytes",
        "owner",
        "ptr",
        "stream_owner",
        "streams",
    )

    def __init__(self, device: Device, ptr: int, owner: object = None, framework: Framework | None = None) -> None:
        self.device, self.ptr, self.owner, self.framework = device, ptr, owner, framework
        self.stream_owner = framework if framework and framework.has_current_stream else None
        """Whose current stream a call on this buffer defaults to. A result takes it over from the arguments."""
        self.nbytes = self.guard = 0
        """Of memory that we allocated: its size, and that of the guard band on each side."""
        self.streams: dict[Stream, bool] = {}
        """True for those that wrote."""
        self.last_reader: Stream | None = None
        self.last_writer: Stream | None = None

    def note_read(self, stream: Stream) -> None:
        self._forget_idle_streams()
        self.streams.setdefault(stream, False)
        self.last_reader = stream

    def note_write(self, stream: Stream) -> None:
        self._forget_idle_streams()
        self.streams[stream] = True
        self.last_writer = stream

    def tails(self, *, readers: bool, apart_from: Stream | None = None) -> list[Event]:
        """Events that follow every write so far, and every read too if asked."""
        streams = [s for s, wrote in list(self.streams.items()) if (wrote or readers) and s is not apart_from]
        events = _tails(streams)
        if events is None:
            raise CaptureError("the array was used on a stream that is now being captured; do this outside the capture")
        return events

    def _forget_idle_streams(self) -> None:
        if len(self.streams) >= _MAX_TRACKED_STREAMS and not observers:  # to them, waits would go missing
            self.last_reader = self.last_writer = None
            with relaxed_capture_mode():
                for stream in list(self.streams):
                    if stream._idle():
                        self.streams.pop(stream, None)

    @cleanup.finalizer
    def __del__(self) -> None:
        if self.owner is not None:
            cleanup.defer(self.device, _Return(self.owner, list(self.streams)))
        elif self.ptr:
            cleanup.defer(
                self.device,
                functools.partial(
                    _free, self.device, self.ptr - self.guard, self.nbytes + self.guard, list(self.streams)
                ),
            )


def allocate(device: Device, nbytes: int, stream: Stream | None = None, observed: bool = True) -> Buffer:
    """Memory that is valid in `stream`'s order, or with no stream, on all streams at once."""
    cleanup.run()
    if nbytes == 0:
        return Buffer(device, 0)
    where = stream or private_stream(device, "idle")
    guard = max(observer.guard_bytes for observer in observers) if observers and observed else 0
    with device, relaxed_capture_mode():
        try:
            ptr = call(cu.cuMemAllocFromPoolAsync, nbytes + 2 * guard, pool(device), where._raw)
        except OutOfMemoryError:
            free, total = call(cu.cuMemGetInfo)
            raise OutOfMemoryError(
                f"{device} is out of memory: {nbytes:,} bytes were asked for, and {free:,} of {total:,} are free",
                "CUDA_ERROR_OUT_OF_MEMORY",
            ) from None
        buffer = Buffer(device, int(ptr) + guard)
        buffer.nbytes, buffer.guard = nbytes, guard
        for observer in observers if observed else ():
            observer.allocated(buffer, where)
        if stream is None:
            call(cu.cuStreamSynchronize, where._raw)  # no user's work runs there, so this never waits for any
    if stream is not None:
        if stream._last_use is not None:
            stream._last_use._record(stream)
        buffer.note_write(stream)
    return buffer


@functools.cache
def pool(device: Device) -> Any:
    """A pool of our own, so that its settings change nobody else's."""
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    handle, attribute = call(cu.cuMemPoolCreate, properties), cu.CUmemPool_attribute
    call(
        cu.cuMemPoolSetAttribute, handle, attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(_POOL_KEEPS_BYTES)
    )
    # Otherwise the driver may make one stream wait for another, only to reuse a block.
    call(cu.cuMemPoolSetAttribute, handle, attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)
    return handle


def _tails(streams: Iterable[Stream]) -> list[Event] | None:
    events = [stream._tail() for stream in streams]
    return None if None in events else [event for event in events if event]


def _free(device: Device, ptr: int, nbytes: int, streams: list[Stream]) -> bool:
    if len(streams) == 1 and streams[0]._last_use is None:
        where = streams[0]
        if where._capturing():
            return False
    else:
        events = _tails(streams)
        if events is None:
            return False
        where = private_stream(device, "free")
        for event in events:
            where._wait_event(event)
    call(cu.cuMemFreeAsync, ptr, where._raw)
    for observer in observers:
        observer.freed(ptr, nbytes, streams)
    return True


class _Return:
    """Holds another library's array until our work on it has ended."""

    def __init__(self, owner: object, streams: list[Stream]) -> None:
        self.owner, self.streams = owner, streams
        self.events: list[Event] | None = None

    def __call__(self) -> bool:
        if self.events is None:
            self.events = _tails(self.streams)
        return self.events is not None and all(event._done() for event in self.events)


class Pinned:
    """Page-locked host memory, which kernels can address too. Small blocks are reused, as pinning takes long."""

    def __init__(self, device: Device, nbytes: int) -> None:
        size = max(4096, 1 << (nbytes - 1).bit_length()) if nbytes <= _PINNED_KEEPS_BYTES // 4 else nbytes
        spare = _spare_pinned(device)
        try:
            ptr = spare[size].pop()
        except (KeyError, IndexError):
            cleanup.run()
            with device, relaxed_capture_mode():
                ptr = int(call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE))
        self.device, self.size, self.ptr = device, size, ptr
        self.bytes: NDArray[np.uint8] = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(ptr))

    @cleanup.finalizer
    def __del__(self) -> None:
        if hasattr(self, "ptr"):
            spare = _spare_pinned(self.device)
            if self.size + sum(size * len(blocks) for size, blocks in list(spare.items())) <= _PINNED_KEEPS_BYTES:
                spare.setdefault(self.size, []).append(self.ptr)
            else:
                cleanup.defer_call(self.device, cu.cuMemFreeHost, self.ptr)


@functools.cache
def _spare_pinned(device: Device) -> dict[int, list[int]]:
    return {}
