"""What rtkernels raises, apart from ValueError and TypeError for wrong arguments."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("rtkernels", "torch", "cupy", "contextlib")


class RtkernelsError(RuntimeError):
    """The base of every error below."""


class CompileError(RtkernelsError):
    """NVRTC is missing, or it rejected a source. `log` is its output, with real file names."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class CompileForbiddenError(CompileError):
    """A kernel is in no cache, and RTKERNELS_NO_COMPILE forbids building it."""


class CudaError(RtkernelsError):
    """A driver call failed. `status` is the name of its CUresult."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


class NoDeviceError(CudaError):
    """There is no NVIDIA driver, or it shows no GPU."""


class OutOfMemoryError(CudaError):
    """Device or pinned memory ran out."""


class ForkError(CudaError):
    """This process was forked from one that had started CUDA."""


class CaptureError(CudaError):
    """Something was done that a graph capture doesn't allow."""


class WaitTimeoutError(RtkernelsError, TimeoutError):
    """The GPU was still busy when a wait's timeout passed. The work goes on."""


class RtkernelsWarning(UserWarning):
    """Work goes on, but more slowly than it could, or perhaps not as it was meant."""


def warn(message: str) -> None:
    """An RtkernelsWarning at the user's line, however deep in our code or a framework's it arose."""
    frame: FrameType = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RtkernelsWarning, stacklevel=level)
