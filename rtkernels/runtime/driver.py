"""Starting the driver, calling and polling it, and turning its statuses into errors. The runtime's lowest layer."""

import ctypes
import functools
import gc
import operator
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from rtkernels.errors import CaptureError, CudaError, ForkError, NoDeviceError, OutOfMemoryError, WaitTimeoutError

__all__ = [
    "call",
    "cu",
    "error",
    "finished",
    "poll",
    "recent",
    "record_unless_capturing",
    "start",
]

_FORKED = (
    "CUDA can't be used in a process that was forked after CUDA started. Start workers with spawn: "
    'multiprocessing.get_context("spawn")'
)
_FAULTS = ("ILLEGAL_", "MISALIGNED_", "LAUNCH_FAILED", "ASSERT", "INVALID_PC", "HARDWARE_STACK")
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_SPIN_SECONDS = 2e-3
_UNDER_SANITIZER = "NV_SANITIZER_INJECTION_PORT_BASE" in os.environ
"""compute-sanitizer takes no query for a wait, and would see races between work that the host has put in order."""

_started_in: int | None = None

recent: deque[str] = deque(maxlen=8)
"""The names of the last pieces of work, for the message of a fault."""


def start() -> None:
    global _started_in
    if _started_in is not None:
        if _started_in != os.getpid():
            raise ForkError(_FORKED)
        return
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as missing:  # with no driver there is no status either
        raise NoDeviceError("no NVIDIA driver was found (libcuda.so.1 doesn't load)") from missing
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise NoDeviceError(f"the NVIDIA driver shows no GPU{hint}", status.name)
    if status == cu.CUresult.CUDA_ERROR_STUB_LIBRARY:
        raise NoDeviceError("libcuda.so.1 is the toolkit's stub, not a driver", status.name)
    if status:
        raise error(status, "cuInit")
    _started_in = os.getpid()


def call(function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
    """Call the driver and return what follows the status: nothing, one value or a tuple."""
    result = function(*args)
    if result[0]:
        raise error(result[0], function.__name__)
    return result[1] if len(result) == 2 else result[1:] or None


def finished(query: Callable[[Any], tuple[Any]], raw: Any) -> bool:
    """`query` is cuStreamQuery or cuEventQuery."""
    (status,) = query(raw)
    if status is not _NOT_READY and status:
        raise error(status, "waiting for the GPU")
    if _UNDER_SANITIZER and not status:
        call(cu.cuEventSynchronize if query is cu.cuEventQuery else cu.cuStreamSynchronize, raw)
    return not status


def poll(query: Callable[[Any], tuple[Any]], raw: Any, timeout: float | None) -> None:
    """The driver's own waits can't be interrupted. So spin briefly, then sleep for a small share of the time so far."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout is {timeout}; it should be None or a number of seconds, 0 or more")
    began = time.monotonic()
    while not finished(query, raw):
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise WaitTimeoutError(f"the GPU was still busy after {timeout:g} s")
        if waited > _SPIN_SECONDS:
            time.sleep(min(waited / 64, 5e-3))


def record_unless_capturing(event: int, stream: int) -> bool:
    """Record `event`, unless a capture holds `stream` or takes it meanwhile. After False, leave the event alone.

    A record spoils no capture, but the driver crashes if another thread ends the capture at that moment. Another
    library takes no lock of ours, but between beginning a capture and ending it, it needs the GIL. So the check, the
    record and a second check are made without letting go of the GIL, and with no Python code between them.
    """
    library, state, handle = _holding_the_gil(), ctypes.c_int(), ctypes.c_void_p(stream)
    check = (
        functools.partial(library.cuStreamIsCapturing, handle, ctypes.byref(state)),
        functools.partial(bool, state),
    )
    steps = (*check, functools.partial(library.cuEventRecord, ctypes.c_void_p(event), handle), *check)
    collecting = gc.isenabled()
    try:
        gc.disable()  # a finalizer would be Python code
        failure = next(filter(None, map(operator.call, steps)), None)
    finally:
        if collecting:
            gc.enable()
    if failure is not None and failure is not True and "CAPTURE" not in cu.CUresult(failure).name:
        raise error(cu.CUresult(failure), "cuEventRecord")
    return failure is None


@functools.cache
def _holding_the_gil() -> Any:
    """The driver. cuda.bindings releases the GIL in every call."""
    return ctypes.PyDLL("libcuda.so.1")


def error(status: Any, doing: str) -> CudaError:
    name: str = status.name
    if name == "CUDA_ERROR_NOT_INITIALIZED":  # we always start the driver first, so only a fork undoes that
        return ForkError(_FORKED, name)
    message = f"{doing} failed with {name}: {_describe(status)}"
    if name == "CUDA_ERROR_OUT_OF_MEMORY":
        return OutOfMemoryError(message, name)
    if "CAPTURE" in name:
        return CaptureError(message, name)
    if any(fault in name for fault in _FAULTS):
        message += (
            ". A kernel faulted earlier, and this process can't use the GPU any more.\n"
            f"  Our last launches, oldest first: {', '.join(recent) or 'none'}. Another library's may be guilty too.\n"
            "  RTKERNELS_DEBUG=trace waits after each launch, and so names it.\n"
            "  `rtkernels sanitize -- COMMAND` names the line."
        )
    return CudaError(message, name)


@functools.cache
def _describe(status: Any) -> str:
    failed, text = cu.cuGetErrorString(status)
    return "no description" if failed else str(text.decode())
