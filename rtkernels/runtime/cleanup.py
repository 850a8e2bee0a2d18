"""Releasing driver objects at a safe moment.

The garbage collector runs anywhere, the middle of anyone's graph capture included, where a free or an event record
would be captured or would invalidate the capture. So finalizers only queue their work here. The queue is run whenever
we allocate, create a stream or event, or finish a wait.
"""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call, relaxed_capture_mode

Release = Callable[[], bool]
"""Returns False if it is too early, and is then tried again."""

_Self = TypeVar("_Self")

_queue: deque[tuple[Device, Release]] = deque()
os.register_at_fork(after_in_child=_queue.clear)


def finalizer(method: Callable[[_Self], None]) -> Callable[[_Self], None]:
    """For `__del__`. It is skipped at exit, when modules' names may be gone and the driver frees everything anyway."""
    exiting = sys.is_finalizing

    def unless_exiting(self: _Self) -> None:
        if not exiting():
            method(self)

    return unless_exiting


def defer(device: Device, release: Release) -> None:
    _queue.append((device, release))


def defer_call(device: Device, function: Callable[..., tuple[object, ...]], *args: object) -> None:
    _queue.append((device, lambda: call(function, *args) is None))


def run() -> None:
    if not _queue:
        return
    with relaxed_capture_mode(), contextlib.suppress(IndexError):  # another thread may empty the queue first
        for _ in range(len(_queue)):
            device, release = _queue.popleft()
            with device:
                if not release():
                    _queue.append((device, release))
