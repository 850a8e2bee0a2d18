"""Releasing driver objects at a safe moment.

The garbage collector runs on any thread and at any line, the middle of anyone's graph capture included. So finalizers
queue their work here, and the queue is run whenever we allocate, create a stream or event, or finish a wait. As any
thread may run it, a release uses only events, the runtime's own streams and `Stream._mark`.
"""

import _thread
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rtkernels.errors import CudaError
from rtkernels.runtime.device import Device
from rtkernels.runtime.driver import call
from rtkernels.runtime.observers import observers

Release = Callable[[], bool]
"""Returns False if it is too early, and is then tried again."""

_Self = TypeVar("_Self")

_HURRY_SECONDS = 250e-6
"""Time enough for an event on an idle stream to complete."""
_POLL_SECONDS = 2e-3

lock = threading.RLock()
"""Guards marks, and the queue while it runs. A finalizer may need it at any line, so it is reentrant, and there is only
this one: two could be taken in either order."""

_queue: deque[tuple[Device, Release]] = deque()
_urgent: deque[tuple[Device, Release]] = deque()
"""A release is in one of the two, and gets there in one step, as another thread may run it at once."""
_running = threading.Lock()
_in_background = threading.Lock()


def finalizer(method: Callable[[_Self], None]) -> Callable[[_Self], None]:
    """For `__del__`. It is skipped at exit, when modules' names may be gone and the driver frees everything anyway."""
    exiting = sys.is_finalizing

    def unless_exiting(self: _Self) -> None:
        if not exiting():
            method(self)

    return unless_exiting


def defer(device: Device, release: Release, *, urgent: bool = False) -> None:
    """An urgent release holds much memory, so it is seen through even if the program never calls us again."""
    if not urgent:
        _queue.append((device, release))
        return
    if (device, release) not in _urgent:
        _urgent.append((device, release))
    if _in_background.acquire(blocking=False):
        with contextlib.suppress(RuntimeError):  # no thread starts once Python is shutting down
            _thread.start_new_thread(_finish_urgent, ())  # threading's start() would block, in a finalizer


def defer_call(device: Device, function: Callable[..., tuple[object, ...]], *args: object) -> None:
    _queue.append((device, lambda: call(function, *args) is None))


def run() -> None:
    if not (_queue or _urgent or _running.locked()):
        return
    with lock:
        if _running.locked():  # by this very thread, further up its stack
            return
        with _running:
            for queue in (_queue, _urgent):
                for _ in range(len(queue)):
                    _attempt(*queue.popleft(), urgent=queue is _urgent)


def hurry() -> None:
    """For a finalizer that has let go of much memory: what the GPU has finished with is back when this returns."""
    if observers:  # a check may be in the middle of an update, further up the stack
        return
    with contextlib.suppress(CudaError):  # a fault or a fork, which the program's next call reports
        run()
        deadline = time.monotonic() + _HURRY_SECONDS
        while _urgent and time.monotonic() < deadline:
            run()


def _attempt(device: Device, release: Release, urgent: bool) -> None:
    """A release that fails or is interrupted isn't tried again: a leak does less harm than a second free."""
    with device:
        if not release():
            defer(device, release, urgent=urgent)


def _finish_urgent() -> None:
    """The body of a thread that lives only while an urgent release waits for the GPU."""
    while True:
        time.sleep(_POLL_SECONDS)
        try:
            with contextlib.suppress(CudaError):
                run()
        finally:
            _in_background.release()
        if not (_urgent and _in_background.acquire(blocking=False)):
            return


def _forget_the_parent() -> None:
    global lock, _running, _in_background
    lock, _running, _in_background = threading.RLock(), threading.Lock(), threading.Lock()
    _queue.clear()
    _urgent.clear()


os.register_at_fork(after_in_child=_forget_the_parent)
