"""Warning of torch's and CuPy's own work inside a capture of ours.

That work goes to the framework's current stream, so it runs once and is missing from the graph. It isn't redirected:
uploading a constant there is legitimate, and would fail in a capture. Where the caller has redirected it, the
framework's allocator doesn't know of the graph, and hands its temporaries out again. Both deserve a warning, unless the
redirected operator has no temporaries.
"""

import functools
import sys
from typing import Any

from rtkernels.errors import warn
from rtkernels.runtime.device import Device
from rtkernels.runtime.frameworks import capturing_stream

_NO_WORK = ("empty", "new_empty", "record_stream", "_local_scalar_dense", "is_", "sym_", "_unsafe_view", "set_")
_NO_TEMPORARIES = ("copy_.", "fill_.", "zero_.")


class Lookout:
    """Watches the calling thread, from `start` to `stop`. The latter may be called again, and at any point."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._torch_mode = self._cupy_hook = None

    def start(self) -> None:
        if dispatch := sys.modules.get("torch.utils._python_dispatch"):
            self._torch_mode = _torch_mode(dispatch.TorchDispatchMode)(self._device)
            # Entering the mode would also set flags that all threads share.
            dispatch._push_mode(self._torch_mode)
        if hook := getattr(sys.modules.get("cupy.cuda"), "MemoryHook", None):
            self._cupy_hook = _cupy_hook(hook)(self._device)
            self._cupy_hook.__enter__()

    def stop(self) -> None:
        if self._torch_mode is not None:
            dispatch = sys.modules["torch.utils._python_dispatch"]
            if dispatch._get_current_dispatch_mode() is self._torch_mode:
                dispatch._pop_mode()
        if self._cupy_hook is not None:
            sys.modules["cupy.cuda.memory_hook"].get_memory_hooks().pop(self._cupy_hook.name, None)


def _complain(what: str, device: Device, mend: str) -> None:
    if capturing_stream(device):
        warn(f"{what} is captured by rtkernels.capture(), but the graph doesn't keep its memory alive. {mend}")
    else:
        warn(f"{what} inside rtkernels.capture() runs once, now, and is left out of the graph. {mend}")


@functools.cache
def _torch_mode(base: Any) -> Any:
    class Mode(base):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __init__(self, device: Device) -> None:
            super().__init__()
            self.device = device

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # which spares the capture the import of Dynamo

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            if _does_work(operator, args, result) and _holds_gpu_tensor([result, args, list((kwargs or {}).values())]):
                if _allocates_nothing(operator) and capturing_stream(self.device):
                    return result
                mend = "Move it before the block, or capture with torch.cuda.graph and rtkernels.torch"
                _complain(f"the torch operator {operator}", self.device, mend)
            return result

    return Mode


def _does_work(operator: Any, args: Any, result: Any) -> bool:
    if getattr(operator, "is_view", False):  # `to`, `reshape` and `contiguous` only may be views
        return hasattr(result, "is_cuda") and not sys.modules["torch"]._C._is_alias_of(result, args[0])
    return not operator.__name__.startswith(_NO_WORK)


def _allocates_nothing(operator: Any) -> bool:
    """Element-wise work, in place or with `out=`."""
    if sys.modules["torch"].Tag.pointwise in getattr(operator, "tags", ()):
        return bool(operator._schema.is_mutable)
    return bool(operator.__name__.startswith(_NO_TEMPORARIES))


def _holds_gpu_tensor(value: Any) -> bool:
    return any(map(_holds_gpu_tensor, value)) if isinstance(value, list | tuple) else getattr(value, "is_cuda", False)


@functools.cache
def _cupy_hook(base: Any) -> Any:
    class Hook(base):  # type: ignore[misc]
        """CuPy tells nobody of its launches, but most of them allocate."""

        def __init__(self, device: Device) -> None:
            self.device, self.name = device, f"rtkernels {id(self)}"

        def malloc_preprocess(self, **_: int) -> None:
            _complain("CuPy's work", self.device, "Move it before the block, or capture with CuPy's own stream")

    return Hook
