"""Where the debug checks listen in. With none on, each hook costs one test of an empty list."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rtkernels.runtime.layout import Layout

# The modules that define these three call the hooks, so they import this one.
_Stream = Any
_Event = Any
_Buffer = Any


class Access(NamedTuple):
    """One array of a piece of work."""

    name: str
    ptr: int
    layout: Layout
    written: bool
    scratch: bool = False


class Work(Protocol):
    name: str

    def issue(self, stream: _Stream) -> None:
        """Call the driver, whichever context is current."""

    def accesses(self) -> Sequence[Access]:
        """Only observers ask."""


class Observer:
    guard_bytes = 0
    """What it wants on each side of a new allocation."""

    def before(self, work: Work, stream: _Stream) -> None: ...

    def after(self, work: Work, stream: _Stream, written: Sequence[_Buffer]) -> None: ...

    def recorded(self, event: _Event, stream: _Stream) -> None: ...

    def waited(self, stream: _Stream, event: _Event) -> None: ...

    def host_waited(self, finished: _Stream | _Event) -> None:
        """The program itself has seen this finish. The runtime's own polling doesn't count: it depends on timing."""

    def allocated(self, buffer: _Buffer, stream: _Stream) -> None: ...

    def freed(self, ptr: int, nbytes: int, streams: Sequence[_Stream]) -> None:
        """The memory won't be reused before the work so far on `streams` has ended."""


observers: list[Observer] = []
