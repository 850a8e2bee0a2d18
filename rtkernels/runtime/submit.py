"""The one path that every launch, copy, fill and replay takes to the GPU.

It knows the stream and the arrays, so this is where work is ordered after other libraries' streams, where arrays
learn who uses them, and where a graph takes hold of what it captures.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.frameworks import Framework
from rtkernels.runtime.memory import Buffer
from rtkernels.runtime.observers import Access, Work, observers, recent
from rtkernels.runtime.stream import Event, Stream, default_stream, enclosing, hold_until_done, named_stream


class DriverCall:
    """Work that is one driver function, whose last parameter is the stream."""

    def __init__(
        self, name: str, function: Callable[..., tuple[Any]], args: tuple[Any, ...], *accesses: Access
    ) -> None:
        self.name, self.function, self.args, self._accesses = name, function, args, accesses

    def issue(self, stream: Stream) -> None:
        with stream._device:
            call(self.function, *self.args, stream._raw)

    def accesses(self) -> Sequence[Access]:
        return self._accesses


class Footprint:
    """The memory that a piece of work touches."""

    __slots__ = ("borrowed", "frameworks", "reads", "stream_owner", "writes")
    _LISTS = ("borrowed", "frameworks", "reads", "writes")

    def __init__(self) -> None:
        self.reads: list[Buffer] = []
        self.writes: list[Buffer] = []
        self.borrowed: list[object] = []
        """What keeps other libraries' arrays alive."""
        self.frameworks: list[Framework] = []
        """Whose arrays those are."""
        self.stream_owner: Framework | None = None
        """Whose current stream is the default."""

    def add(self, buffer: Buffer, written: bool) -> None:
        (self.writes if written else self.reads).append(buffer)
        self.stream_owner = self.stream_owner or buffer.stream_owner
        if buffer.framework is not None and buffer.framework not in self.frameworks:
            self.frameworks.append(buffer.framework)

    def pass_on_stream_owner(self) -> None:
        """So that a call on nothing but our results runs on the same stream as the call that made them."""
        for buffer in self.writes:
            buffer.stream_owner = self.stream_owner

    def merge(self, other: "Footprint") -> None:
        self.stream_owner = self.stream_owner or other.stream_owner
        for name in self._LISTS:
            getattr(self, name).extend(getattr(other, name))

    def drop_repeats(self) -> None:
        for name in self._LISTS:
            setattr(self, name, list({id(item): item for item in getattr(self, name)}.values()))

    def stream(self, stream: Any, device: Device) -> Stream:
        """What `stream=` means for this work."""
        if (stream is not None or enclosing.streams) and (named := named_stream(stream, device)):
            return named
        return default_stream(device) if self.stream_owner is None else self.stream_owner.stream(device)


class Replay(DriverCall):
    """A graph of ours, from the start of its capture."""

    def __init__(self) -> None:
        super().__init__("a graph's replay", cu.cuGraphLaunch, ())
        self.footprint = Footprint()
        self.seen: object = None
        """What the race check learned of it during the capture."""


captures: dict[int, Replay] = {}
"""Our captures that are under way, by their ids."""


def submit(work: Work, footprint: Footprint, stream: Stream) -> None:
    crosses = False
    for framework in footprint.frameworks:
        home = framework.stream(stream._device)
        if home.handle != stream.handle and not stream._capturing():
            crosses = True
            if not home._capturing():
                stream._wait_event(Event()._record(home))

    recent.append(work.name)
    if observers:
        _issue_observed(work, footprint, stream)
    else:
        work.issue(stream)

    if captures and (graph := captures.get(stream._capture_id() or 0)):
        graph.footprint.merge(footprint)
        return
    for buffer in footprint.reads:
        if buffer.last_reader is not stream:
            buffer.note_read(stream)
    for buffer in footprint.writes:
        if buffer.last_writer is not stream:
            buffer.note_write(stream)
    if crosses:  # their allocators reuse memory in the order of their own stream, which doesn't wait for this one
        hold_until_done(stream, footprint.borrowed)
    if stream._last_use is not None and not stream._capturing():
        stream._last_use._record(stream)


def _issue_observed(work: Work, footprint: Footprint, stream: Stream) -> None:
    listening = list(observers)
    for observer in listening:
        observer.before(work, stream)
    work.issue(stream)
    for observer in listening:
        observer.after(work, stream, footprint.writes)
