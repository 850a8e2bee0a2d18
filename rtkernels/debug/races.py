"""The race check: tells ordering.py what the runtime does, and puts its conflicts into words."""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rtkernels.debug import ordering
from rtkernels.debug.captured import CapturedGraph
from rtkernels.debug.findings import Finding, Site, site_of
from rtkernels.debug.ordering import Clock, Conflict, EagerOrder, Timeline, Use
from rtkernels.errors import RtkernelsWarning
from rtkernels.runtime.memory import Buffer
from rtkernels.runtime.observers import Access, Observer, Work
from rtkernels.runtime.stream import Event, Stream
from rtkernels.runtime.stream_handles import PER_THREAD_HANDLE
from rtkernels.runtime.submit import Replay, captures

_FOREIGN_GRAPHS_KEPT = 8


class Who(NamedTuple):
    site: Site
    stream: int
    foreign: bool
    """Whether another library may have made this stream wait."""
    replayed_at: Site | None = None


class RaceCheck(Observer):
    def __init__(self, report: Callable[[Finding], None]) -> None:
        self._report = report
        self._lock = threading.RLock()
        self._order = EagerOrder()
        self._key = object()
        self._replays: weakref.WeakKeyDictionary[Replay, Clock] = weakref.WeakKeyDictionary()
        self._foreign: dict[tuple[int, int], Timeline] = {}
        self._events: weakref.WeakKeyDictionary[Event, Clock] = weakref.WeakKeyDictionary()
        self._reported: set[tuple[Site, str, Site, str]] = set()
        self.captures: dict[int, CapturedGraph] = {}
        """The latest ones, by capture id. A Graph of ours holds its own for as long as it lives."""
        self.disjoint: list[tuple[int, int, object]] = []
        """The open `disjoint` blocks: a span of addresses and its group."""

    def after(self, work: Work, stream: Stream, written: Sequence[Buffer]) -> None:
        self.add(work.name, work.accesses(), stream, work if isinstance(work, Replay) else None)

    def add(self, name: str, accesses: Sequence[Access], stream: Stream, replay: Replay | None = None) -> None:
        site, capture = site_of(name), stream._capture_id()
        who = Who(site, stream.handle, _is_foreign(stream))
        if replay is not None:
            uses = _replayed_uses(replay, who)
        else:
            uses = [
                Use(access, who, self._group(access) if self.disjoint else None)
                for access in accesses
                if access.layout.size
            ]
        with self._lock:
            if capture is None:
                line = self._timeline(stream)
                if replay is not None:  # the driver runs a graph's replays one after another, on any streams
                    line.follow(self._replays.get(replay, {}))
                conflicts = self._order.add(line, uses)
                if replay is not None:
                    self._replays[replay] = line.now()
            else:
                conflicts = self._captured(capture).add(stream, site, uses)
            for conflict in conflicts:
                self._describe(conflict, in_graph=capture is not None)

    def recorded(self, event: Event, stream: Stream) -> None:
        with self._lock:
            self._events[event] = {} if stream._capturing() else self._timeline(stream).now()

    def waited(self, stream: Stream, event: Event) -> None:
        with self._lock:
            self._timeline(stream).follow(self._events.get(event, {}))

    def host_waited(self, finished: Stream | Event) -> None:
        with self._lock:
            ordering.host_saw(
                self._timeline(finished).now() if isinstance(finished, Stream) else self._events.get(finished, {})
            )

    def host_waited_for_all(self) -> None:
        with self._lock:
            self._order = EagerOrder()

    def stream_waited(self, stream: Stream, other: Stream) -> None:
        with self._lock:
            self._timeline(stream).follow(self._timeline(other).now())

    def freed(self, ptr: int, nbytes: int, streams: Sequence[Stream]) -> None:
        with self._lock:
            self._order.forget(ptr, ptr + nbytes, [self._timeline(stream) for stream in streams])

    def _timeline(self, stream: Stream) -> Timeline:
        if stream._owned or stream.handle == PER_THREAD_HANDLE:
            line: Timeline = stream._notes.get(self._key) or stream._notes.setdefault(self._key, Timeline())
            return line
        key = (stream._device.ordinal, stream.handle)
        return self._foreign.get(key) or self._foreign.setdefault(key, Timeline())

    def _captured(self, capture: int) -> CapturedGraph:
        if capture not in self.captures:
            self.captures = dict(list(self.captures.items())[-_FOREIGN_GRAPHS_KEPT:]) | {capture: CapturedGraph()}
            if ours := captures.get(capture):
                ours.seen = self.captures[capture]
        return self.captures[capture]

    def _group(self, access: Access) -> object:
        start, end = (access.ptr + offset for offset in access.layout.span)
        return next((group for low, high, group in self.disjoint if low <= start and end <= high), None)

    def _describe(self, conflict: Conflict, in_graph: bool) -> None:
        (first, earlier, _), (second, later, _) = conflict
        assert isinstance(earlier, Who) and isinstance(later, Who)
        key = (earlier.site, first.name, later.site, second.name)
        if key in self._reported:
            return
        self._reported.add(key)
        certain = in_graph or not (earlier.foreign or later.foreign)
        (low, high), (other_low, other_high) = ([a.ptr + offset for offset in a.layout.span] for a in (first, second))
        start, end = max(low, other_low), min(high, other_high)
        verdict, witness = "a race" if certain else "a possible race", "in the graph" if in_graph else "that we saw"
        lines = [
            f"{verdict}: nothing {witness} orders these two",
            _line(first, earlier),
            _line(second, later),
            f"  they overlap in bytes {start - other_low:,} to {end - other_low:,} of {second.name}",
        ]
        after, before = (who.replayed_at or who.site for who in (earlier, later))
        mend = (
            f"between {after.file}:{after.line} and {before.file}:{before.line}, make stream {later.stream:#x} wait "
            f"for stream {earlier.stream:#x}, as in second.wait(first)"
        )
        if not in_graph and (not certain or _framework_loaded()):
            mend += ". If another library waits already, say so with debug.declare_wait or debug.declare_host_wait"
        self._report(Finding("races", "\n".join(lines), (earlier.site, later.site), mend, certain))


def _line(access: Access, who: Who) -> str:
    replayed = f", replayed at {who.replayed_at.file}:{who.replayed_at.line}" if who.replayed_at else ""
    return (
        f"  {who.site}{replayed}, on stream {who.stream:#x},\n"
        f"    {'writes' if access.written else 'reads'} {access.name}: {access.layout} at {access.ptr:#x}"
    )


def _framework_loaded() -> bool:
    return "torch" in sys.modules or "cupy" in sys.modules


def _is_foreign(stream: Stream) -> bool:
    return not stream._owned and (stream.handle != 0 or _framework_loaded())


def _replayed_uses(replay: Replay, who: Who) -> list[Use]:
    if not isinstance(replay.seen, CapturedGraph):
        message = "a graph that was captured with the race check off is replayed, so its work isn't checked"
        if replay.footprint.writes or replay.footprint.borrowed:
            warnings.warn_explicit(message, RtkernelsWarning, who.site.file, who.site.line)
        return []
    uses = replay.seen.order.uses()
    return [
        Use(access, Who(was.site, who.stream, who.foreign, who.site), group)
        for access, was, group in uses
        if isinstance(was, Who)
    ]
