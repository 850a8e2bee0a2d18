"""A GPU's memory pool: handing out blocks, and taking each back after the work that uses it.

A dropped block takes one of two ways back:

- If one stream used it, it waits in that stream's lane, and the next allocation on that stream frees it there. That is
  the way of nearly all results, and it touches no stream but the caller's own.
- Everything else, and the lanes of streams that no longer allocate, is swept up once enough has gathered. A sweep takes
  a mark of each stream concerned, and frees the blocks on a stream of the runtime's own that waits for the marks.
"""

import enum
import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rtkernels.errors import CudaError, OutOfMemoryError
from rtkernels.runtime import cleanup
from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.frameworks import side_streams
from rtkernels.runtime.observers import observers
from rtkernels.runtime.stream import Event, Stream, private_stream

# A sweep starts at any of these.
_SWEEP_BYTES = 32 << 20
_SWEEP_BLOCKS = 1024
_SWEEP_LANES = 32

_KEEPS_BYTES = 256 << 20
_SPARE_BYTES = _KEEPS_BYTES - _SWEEP_BYTES
"""With more than this freed and not reused, the pool is trimmed."""


class Exposure(enum.IntEnum):
    """Where a block may be in use, apart from the streams that it lists."""

    NONE = 0
    SIDE_STREAMS = 1
    """It was exported. torch's `record_stream` ignores memory that isn't torch's, so any of its streams may read it."""
    ANY_STREAM = 2
    """It was exported to a stream that we can't touch again, as its handle may be gone."""


class Block(NamedTuple):
    ptr: int
    nbytes: int
    streams: list[Stream]
    exposure: Exposure
    owner: object
    """Another library's array, which we only let go of. None for the pool's memory."""


class _Lane:
    """The dropped blocks that only one stream has used."""

    def __init__(self) -> None:
        self.blocks: deque[Block] = deque()
        self.helper: Stream | None = None
        """Where a sweep frees them. It waits for no other stream, so the lane's stream can wait for it at no cost."""
        self.swept: Event | None = None
        """Follows those frees. After a wait for it, the driver lets the stream reuse the memory at once."""


class _Steps:
    """A release, from a generator that yields the event that it waits for, or None while a capture is in its way."""

    def __init__(self, steps: Iterator[Event | None]) -> None:
        self.steps = steps
        self.waits_for: Event | None = None

    def __call__(self) -> bool:
        self.waits_for = None
        for self.waits_for in self.steps:  # noqa: B020
            return False
        return True


class Pool:
    """Finalizers call `drop` at any line of any thread, so blocks only ever move by a deque's atomic operations. The
    counts decide nothing but when to sweep and trim, and may be a little off."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._raw = _create(device)
        self._lanes: set[Stream] = set()
        self._shared: deque[Block] = deque()
        self._exported: deque[Block] = deque()
        self._dropped_bytes = self._dropped_blocks = self._spare_bytes = 0
        self._unfinished: set[_Steps] = set()
        self._last_frees: dict[Stream, Event] = {}

    def allocate(self, nbytes: int, stream: Stream) -> int:
        """In the order of `stream`, which is the caller's to use and isn't being captured. Needs `with device`."""
        if lane := stream._notes.get(self):
            self._free_lane(lane, stream)
        try:
            return self._take(nbytes, stream)
        except OutOfMemoryError:
            self.release()
        try:
            return self._take(nbytes, stream)
        except OutOfMemoryError:
            free, total = call(cu.cuMemGetInfo)
            raise OutOfMemoryError(
                f"{self.device} is out of memory: {nbytes:,} bytes were asked for, and {free:,} of {total:,} are free",
                "CUDA_ERROR_OUT_OF_MEMORY",
            ) from None

    def drop(self, block: Block) -> None:
        if block.exposure:
            self._exported.append(block)
        elif block.owner is not None:  # it may be a view that keeps far more alive, so it waits for no sweep
            self._start([block], block.streams, urgent=block.nbytes > _SPARE_BYTES)
            if block.nbytes > _SPARE_BYTES:
                cleanup.hurry()
            return
        elif self._raw is None or len(block.streams) > 1 or (block.streams and block.streams[0]._last_use):
            self._shared.append(block)
        else:
            stream = block.streams[0] if block.streams else private_stream(self.device, "idle")
            (stream._notes.get(self) or stream._notes.setdefault(self, _Lane())).blocks.append(block)
            self._lanes.add(stream)
        self._dropped_bytes += block.nbytes
        self._dropped_blocks += 1
        if (
            self._dropped_bytes > _SWEEP_BYTES
            or self._dropped_blocks > _SWEEP_BLOCKS
            or len(self._lanes) > _SWEEP_LANES
        ):
            self._sweep()
            cleanup.hurry()

    def release(self) -> None:
        """Wait for the work on all that was dropped, and give the driver every byte that no array holds."""
        self._sweep(fence_every_lane=True)
        cleanup.run()
        for steps in list(self._unfinished):
            event = None
            while steps.waits_for is not event and (event := steps.waits_for):
                event._poll()
                cleanup.run()
        for event in list(self._last_frees.values()):
            event._poll()
        with cleanup.lock, self.device:
            self._trim(self._finished_frees())
            self._spare_bytes = 0

    def _take(self, nbytes: int, stream: Stream) -> int:
        if self._raw is None:
            return int(call(cu.cuMemAlloc, nbytes))
        ptr = int(call(cu.cuMemAllocFromPoolAsync, nbytes, self._raw, stream._raw))
        self._spare_bytes = max(0, self._spare_bytes - nbytes)
        return ptr

    def _free_lane(self, lane: _Lane, stream: Stream) -> None:
        if swept := lane.swept:
            lane.swept = None
            stream._wait_event(swept)
        if lane.blocks:
            blocks = _take_all(lane.blocks)
            self._dropped_bytes = max(0, self._dropped_bytes - self._free(blocks, stream))
            self._dropped_blocks = max(0, self._dropped_blocks - len(blocks))
            if self._spare_bytes > _SPARE_BYTES:
                self._fence(stream)

    def _free(self, blocks: list[Block], stream: Stream) -> int:
        nbytes = 0
        for block in blocks:
            _tell_observers(block)
            call(cu.cuMemFreeAsync, block.ptr, stream._raw)
            nbytes += block.nbytes
        self._spare_bytes += nbytes
        return nbytes

    def _sweep(self, fence_every_lane: bool = False) -> None:
        """Only sorts the blocks into releases, which the cleanup queue runs."""
        urgent = self._dropped_bytes > _SWEEP_BYTES
        self._dropped_bytes = self._dropped_blocks = 0
        for stream in list(self._lanes):
            self._lanes.discard(stream)
            lane = stream._notes[self]
            if (blocks := _take_all(lane.blocks)) or fence_every_lane:
                self._start(blocks, [stream], urgent, lane)
        for waiting in (self._shared, self._exported):
            if blocks := _take_all(waiting):
                self._start(blocks, {stream for block in blocks for stream in block.streams}, urgent)

    def _start(self, blocks: list[Block], streams: Iterable[Stream], urgent: bool, lane: _Lane | None = None) -> None:
        steps = _Steps(self._give_back(blocks, set(streams), lane))
        self._unfinished.add(steps)
        cleanup.defer(self.device, functools.partial(self._advance, steps), urgent=urgent)

    def _advance(self, steps: _Steps) -> bool:
        self._unfinished.discard(steps)
        if not (done := steps()):
            self._unfinished.add(steps)
        return done

    def _give_back(self, blocks: list[Block], streams: set[Stream], lane: _Lane | None) -> Iterator[Event | None]:
        # 1. Find the end of the work that may use the blocks.
        exposure = max((block.exposure for block in blocks), default=Exposure.NONE)
        if exposure is Exposure.ANY_STREAM:
            _wait_for_every_stream()
            streams.clear()
        elif exposure is Exposure.SIDE_STREAMS:
            streams.update(side_streams(self.device))
        marks: dict[Stream, Event] = {}
        while streams:
            marks |= {stream: mark for stream in streams if (mark := stream._mark())}
            if streams := streams - marks.keys():
                yield None

        # 2. The pool's memory is freed on the GPU, behind the marks.
        if self._raw is not None and ((ours := [block for block in blocks if block.owner is None]) or lane):
            helper = private_stream(self.device, "free")
            if lane:
                if lane.helper is None or lane.helper._last_use:  # it was destroyed, in a garbage cycle with the lane
                    lane.helper = Stream(self.device)
                helper = lane.helper
            for mark in marks.values():
                helper._wait_event(mark)
            self._free(ours, helper)
            self._finished_frees()
            fence = self._fence(helper)
            if lane:
                lane.swept = fence
            blocks = [block for block in blocks if block.owner is not None]

        # 3. The rest is let go by the host, once it has seen the marks pass.
        for mark in marks.values() if blocks else ():
            while not mark._done():
                yield mark
        for block in blocks:
            if block.owner is None:
                _tell_observers(block)
                call(cu.cuMemFree, block.ptr)

    def _fence(self, stream: Stream) -> Event:
        """After frees on `stream`. The pool can be trimmed of them once this event has passed."""
        fence = self._last_frees[stream] = Event()._record(stream)
        if self._spare_bytes > _SPARE_BYTES:
            cleanup.defer(self.device, self._trim_when_ready, urgent=True)
        return fence

    def _finished_frees(self) -> list[Event]:
        finished = [(stream, fence) for stream, fence in list(self._last_frees.items()) if fence._done()]
        for stream, fence in finished:
            if self._last_frees.get(stream) is fence:
                del self._last_frees[stream]
        return [fence for _, fence in finished]

    def _trim_when_ready(self) -> bool:
        if self._spare_bytes <= _SPARE_BYTES:  # it was reused meanwhile
            return True
        if (finished := self._finished_frees()) or not self._last_frees:
            self._trim(finished)
        if not self._last_frees:
            self._spare_bytes = 0
        return not self._last_frees

    def _trim(self, finished: list[Event]) -> None:
        """The driver counts a block as free only once a synchronize has seen its free pass, and our waits only poll."""
        if self._raw is not None:
            for fence in finished:
                call(cu.cuEventSynchronize, fence._raw)
            call(cu.cuMemPoolTrimTo, self._raw, 0)


pools: dict[Device, Pool] = {}


def pool_of(device: Device) -> Pool:
    if pool := pools.get(device):
        return pool
    private_stream(device, "idle")  # so that no finalizer has to make it
    with cleanup.lock:
        return pools.get(device) or pools.setdefault(device, Pool(device))


def _create(device: Device) -> Any:
    """A pool of our own, so that its settings change nobody else's. None where the GPU has none, as a vGPU may."""
    properties, attribute = cu.CUmemPoolProps(), cu.CUmemPool_attribute
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    with device:
        try:
            raw = call(cu.cuMemPoolCreate, properties)
        except CudaError as error:
            if error.status == "CUDA_ERROR_NOT_SUPPORTED":
                return None
            raise
        call(cu.cuMemPoolSetAttribute, raw, attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(_KEEPS_BYTES))
        # Otherwise the driver may make one stream wait for another, only to reuse a block.
        call(cu.cuMemPoolSetAttribute, raw, attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0)
    return raw


def _wait_for_every_stream() -> None:
    """A plain free waits for the whole context. Unlike cuCtxSynchronize, it spoils no capture."""
    call(cu.cuMemFree, call(cu.cuMemAlloc, 1))


def _take_all(blocks: deque[Block]) -> list[Block]:
    taken = []
    try:
        while blocks:
            taken.append(blocks.popleft())
    except IndexError:  # another thread took the last
        pass
    return taken


def _tell_observers(block: Block) -> None:
    for observer in observers:
        observer.freed(block.ptr, block.nbytes, None if block.exposure else block.streams)
