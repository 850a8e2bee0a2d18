"""Keeping other libraries' arrays and staging memory alive until the work that uses them has ended."""

import weakref
from collections import deque

from rtkernels.runtime import cleanup
from rtkernels.runtime.device import Device
from rtkernels.runtime.stream import Event, Stream


class _Holder:
    """Keeps objects alive until a stream's work has passed them."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.held: deque[tuple[Event, object]] = deque()
        self.spare: list[Event] = []

    def release_finished(self) -> bool:
        while self.held and self.held[0][0]._done():
            self.spare.append(self.held.popleft()[0])
        return not self.held


_holders: "weakref.WeakKeyDictionary[Stream, _Holder]" = weakref.WeakKeyDictionary()


def hold_until_done(stream: Stream, objects: object) -> None:
    holder = _holders.get(stream) or _holders.setdefault(stream, _Holder(stream._device))
    cleanup.run()
    with cleanup.lock:
        event = holder.spare.pop() if holder.spare else Event()
        holder.held.append((event._record(stream), objects))
        if len(holder.held) == 1:
            cleanup.defer(holder.device, holder.release_finished)
