"""Stream-ordered device memory, and pinned host memory for staging."""

import contextlib
import ctypes
import functools
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rtkernels.errors import CaptureError
from rtkernels.runtime import cleanup
from rtkernels.runtime.device import Device, gpu
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.frameworks import Framework, capturing_stream
from rtkernels.runtime.observers import observers
from rtkernels.runtime.pool import Block, Exposure, pool_of, pools
from rtkernels.runtime.stream import Event, Stream, private_stream

_PINNED_KEEPS_BYTES = 64 << 20
_MAX_TRACKED_STREAMS = 16
_CAPTURE_PATIENCE_SECONDS = 10


class Buffer:
    """A block of device memory, and the streams that have used it.

    It is ours to free, or it belongs to `owner`, an array of `framework`. Either way it is given up only after
    those streams' work.
    """

    __slots__ = (
        "__weakref__",
        "device",
        "exposure",
        "framework",
        "guard",
        "last_reader",
        "last_writer",
        "lent_to",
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
        """Its size, and that of the guard band on each side."""
        self.exposure = Exposure.NONE
        self.streams: dict[Stream, bool] = {}
        """True for those that wrote."""
        self.lent_to: tuple[Stream, ...] = ()
        """Those whose later work counts too, so that they are never forgotten."""
        self.last_reader: Stream | None = None
        self.last_writer: Stream | None = None

    def note_read(self, stream: Stream) -> None:
        if len(self.streams) >= _MAX_TRACKED_STREAMS:
            self._forget_old_streams()
        self.last_reader = stream  # first: if another thread forgets the stream in between, it clears this
        self.streams.setdefault(stream, False)

    def note_write(self, stream: Stream) -> None:
        if len(self.streams) >= _MAX_TRACKED_STREAMS:
            self._forget_old_streams()
        self.last_writer = stream
        self.streams[stream] = True

    def lend(self, stream: Stream, written: bool) -> None:
        """For work that we won't see, from now until the buffer is dropped."""
        if stream not in self.lent_to:
            if stream._last_use is None and len(self.lent_to) < _MAX_TRACKED_STREAMS // 2:
                self.lent_to += (stream,)
            else:
                self.exposure = Exposure.ANY_STREAM
        (self.note_write if written else self.note_read)(stream)

    def tails(self, *, readers: bool, apart_from: Stream | None = None) -> list[Event]:
        """Events that follow every write so far, and every read too if asked."""
        with cleanup.lock:
            streams = [s for s, wrote in list(self.streams.items()) if (wrote or readers) and s is not apart_from]
        return [_mark_after_capture(stream) for stream in streams]

    def _forget_old_streams(self) -> None:
        """So that an array which outlives many streams doesn't keep them all. A stream first gives way to a stand-in,
        and that is forgotten at a later call, once its work has ended."""
        if observers:  # to them, waits would go missing
            return
        with cleanup.lock:
            for stream in list(self.streams):
                if stream in self.lent_to:
                    continue
                # Another thread may be submitting there. Either the mark follows its work, or it notes its stream anew.
                wrote = self.streams.pop(stream, False)
                self.last_reader = self.last_writer = None
                stream._era = object()
                if stream._last_use is None:
                    stream = stream._stand_in()
                elif stream._last_use._done():
                    continue
                if wrote:
                    self.streams[stream] = True
                else:
                    self.streams.setdefault(stream, False)

    @cleanup.finalizer
    def __del__(self) -> None:
        if self.ptr and (self.owner is None or self.last_reader or self.last_writer or self.exposure):
            ptr, nbytes = self.ptr - self.guard, self.nbytes + 2 * self.guard
            pool_of(self.device).drop(Block(ptr, nbytes, list(self.streams), self.exposure, self.owner))


def _mark_after_capture(stream: Stream) -> Event:
    """Another library's capture hides the end of a stream's work. If it is another thread's, it will soon be over."""
    deadline = time.monotonic() + _CAPTURE_PATIENCE_SECONDS
    while (mark := stream._mark()) is None:
        if capturing_stream(stream._device) or threading.active_count() == 1 or time.monotonic() > deadline:
            raise CaptureError("the array was used on a stream that is now being captured; do this outside the capture")
        time.sleep(1e-3)
    return mark


def borrow(device: Device, ptr: int, nbytes: int, owner: object, framework: Framework) -> Buffer:
    """Another library's array, as the work so far on that library's stream leaves it."""
    buffer, stream = Buffer(device, ptr, owner, framework), framework.stream(device)
    stream._used()
    buffer.nbytes, buffer.streams[stream] = nbytes, True
    return buffer


def allocate(device: Device, nbytes: int, stream: Stream | None = None, observed: bool = True) -> Buffer:
    """Memory that is valid in `stream`'s order, or with no stream, on all streams at once."""
    cleanup.run()
    if nbytes == 0:
        return Buffer(device, 0)
    where = stream or private_stream(device, "idle")
    guard = max(observer.guard_bytes for observer in observers) if observers and observed else 0
    with device:
        buffer = Buffer(device, pool_of(device).allocate(nbytes + 2 * guard, where) + guard)
        buffer.nbytes, buffer.guard = nbytes, guard
        for observer in observers if observed else ():
            observer.allocated(buffer, where)
        if stream is None:
            call(cu.cuStreamSynchronize, where._raw)  # no user's work runs there, so this never waits for any
    if stream is not None:
        stream._used()
        buffer.note_write(stream)
    return buffer


def release_memory(device: Any = None) -> None:
    """Give the driver back all GPU and pinned memory that no live array needs: on `device`, or on every GPU.

    It first waits for the work that still uses dropped arrays. Without this call, up to 256 MiB a GPU is kept.
    """
    for where in list(pools) if device is None else [gpu(device)]:
        pool_of(where).release()
        for blocks in list(_spare_pinned(where).values()):
            with contextlib.suppress(IndexError), where:  # until the list is empty, whichever thread took the last
                while True:
                    call(cu.cuMemFreeHost, blocks.pop())


class Pinned:
    """Page-locked host memory, which kernels can address too. Small blocks are reused, as pinning takes long."""

    def __init__(self, device: Device, nbytes: int) -> None:
        size = max(4096, 1 << (nbytes - 1).bit_length()) if nbytes <= _PINNED_KEEPS_BYTES // 4 else nbytes
        spare = _spare_pinned(device)
        try:
            ptr = spare[size].pop()
        except (KeyError, IndexError):
            cleanup.run()
            with device:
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
