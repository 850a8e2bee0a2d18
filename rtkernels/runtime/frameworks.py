"""Other libraries' device arrays. The libraries are found through sys.modules, and never imported."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from rtkernels.runtime import dlpack
from rtkernels.runtime.device import Device, get_device
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.layout import Layout, as_dtype, element_strides, layout_of
from rtkernels.runtime.stream import Stream, foreign_stream, private_stream
from rtkernels.runtime.stream_handles import PER_THREAD_HANDLE, keeps_its_handle

Reading = tuple[int, Layout | None, object]
_HOST_DATA: Reading = (0, None, None)
_MAYBE_AN_OFFSET = 1 << 32


class Framework:
    """Reads arrays through DLPack or `__cuda_array_interface__`; subclasses take faster ways.

    Such a producer is asked to order its data before one private stream of ours, which then stands in for the
    producer's own. That works before we know the consumer's stream, and while that stream is being captured.
    """

    has_current_stream = False

    def read(self, array: Any) -> Reading:
        """The address, the layout and what keeps the memory alive. Host data has no layout."""
        if hasattr(array, "__dlpack_device__"):
            kind, ordinal = array.__dlpack_device__()
            if kind not in dlpack.ON_GPU:
                return _HOST_DATA
            capsule = array.__dlpack__(stream=self.stream(get_device(ordinal)).handle)
            return _with_memory(*dlpack.read(capsule, type(array).__module__.startswith("jax")), capsule, array)
        interface = getattr(array, "__cuda_array_interface__", None)
        return _HOST_DATA if interface is None else _with_memory(*self._read_interface(interface), array, array)

    def stream(self, device: Device) -> Stream:
        """The stream in whose order the framework's arrays are valid."""
        return private_stream(device, "import")

    def note_write(self, array: Any) -> None:
        """An operation is about to write the array."""

    def side_streams(self, device: Device) -> list[Stream]:
        """Those on which it may use an exported array after it has dropped it, without a word to us."""
        return []

    def _read_interface(self, interface: dict[str, Any]) -> tuple[int, Layout]:
        if interface.get("mask") is not None:
            raise TypeError("masked device arrays aren't supported")
        (ptr, readonly), dtype = interface["data"], as_dtype(interface["typestr"])
        device = get_device()
        if ptr:
            with device:
                attribute = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
                device = get_device(int(call(cu.cuPointerGetAttribute, attribute, ptr)))
        if interface.get("stream") is not None:
            producer = foreign_stream(device, interface["stream"], None)
            producer._used()
            if mark := producer._mark():
                self.stream(device)._wait_event(mark)
        strides = element_strides(interface.get("strides"), dtype)
        return ptr, layout_of(tuple(interface["shape"]), strides, dtype, device.ordinal, bool(readonly))


class _Torch(Framework):
    has_current_stream = True

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.plain = {torch.Tensor, torch.nn.Parameter}
        self.increment_version = torch._C._increment_version
        self.last: Stream | None = None
        self.own_handles = {0}
        self.current_handle = getattr(
            torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
        )

    def read(self, array: Any) -> Reading:
        if type(array) in self.plain and (ptr := array.data_ptr()) > _MAYBE_AN_OFFSET:
            strides = None if array.is_contiguous() else array.stride()
            return ptr, _torch_layout(array.shape, strides, array.dtype, array.get_device()), array
        return self._read_unusual(array)

    def note_write(self, array: Any) -> None:
        """So that a backward pass that saved it raises, as it does after torch's own work in place."""
        self.increment_version((array,))

    def _read_unusual(self, array: Any) -> Reading:
        """A mere wrapper, or a tensor whose storage was taken away, gives its offset from null as its address."""
        collectives = sys.modules.get("torch.distributed._functional_collectives")
        if collectives and isinstance(array, collectives.AsyncCollectiveTensor):
            return self.read(array.trigger_wait())  # which makes the current stream wait for the collective
        strides = None if array.is_contiguous() else array.stride()
        layout = _torch_layout(array.shape, strides, array.dtype, array.get_device())
        if layout is None:
            return _HOST_DATA
        try:
            ptr = array.data_ptr()
        except RuntimeError:  # as a fake tensor's does
            ptr = 0
        return _with_memory(0 if ptr == array.storage_offset() * layout.dtype.itemsize else ptr, layout, array, array)

    def stream(self, device: Device) -> Stream:
        handle, last = self.current_handle(device.ordinal), self.last
        if last is not None and last.handle == handle and last._device is device:
            return last
        if handle not in self.own_handles and keeps_its_handle(self.torch.cuda.current_stream(device.ordinal)):
            self.own_handles.add(handle)
        stream = foreign_stream(device, handle, self if handle in self.own_handles else None)
        if handle != PER_THREAD_HANDLE:
            self.last = stream
        return stream

    @functools.cache  # noqa: B019  (there is one _Torch, for good)
    def side_streams(self, device: Device) -> list[Stream]:
        """`torch.cuda.Stream()` deals out a fixed ring of streams for each priority. Going round it twice shows that we
        have seen them all, and leaves the next turn where it was."""
        least, greatest = self.torch.cuda.Stream.priority_range()
        handles: set[int] = set()
        for priority in range(greatest, least + 1):
            drawn: list[int] = []
            while not drawn or len(drawn) < 2 * len(set(drawn)):
                drawn.append(self.torch.cuda.Stream(device.ordinal, priority=priority).cuda_stream)
            handles.update(drawn)
        return [foreign_stream(device, handle, self) for handle in (0, *handles)]


@functools.lru_cache(maxsize=4096)
def _torch_layout(shape: Any, strides: tuple[int, ...] | None, dtype: Any, ordinal: int) -> Layout | None:
    return None if ordinal < 0 else layout_of(tuple(shape), strides, as_dtype(dtype), ordinal)


class _CuPy(Framework):
    has_current_stream = True

    def read(self, array: Any) -> Reading:
        memory = array.data
        return memory.ptr, self.layout(array.shape, array.strides, array.dtype, memory.device_id), array

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, ordinal: int) -> Layout:
        return layout_of(shape, element_strides(strides, dtype), dtype, ordinal)

    def stream(self, device: Device) -> Stream:
        stream = sys.modules["cupy"].cuda.get_current_stream(device.ordinal)
        return foreign_stream(device, stream.ptr, stream if not stream.ptr or keeps_its_handle(stream) else None)


class _Host(Framework):
    def read(self, array: Any) -> Reading:
        return _HOST_DATA


GENERIC = Framework()
_Kind = TypeVar("_Kind", bound=Framework)
_made: dict[type, Any] = {}


def _the(kind: type[_Kind]) -> _Kind:
    made: _Kind = _made.get(kind) or _made.setdefault(kind, kind())
    return made


def _with_memory(ptr: int, layout: Layout | None, owner: object, array: Any) -> Reading:
    if not ptr and layout is not None and layout.size:
        kind = type(array).__name__
        mend = "pass its .to_local() or .full_tensor()" if hasattr(array, "to_local") else "pass one that holds data"
        raise TypeError(f"the {kind} of {layout} has no memory of its own (its address is null); {mend}")
    return ptr, layout, owner


def _framework_of(kind: type) -> Framework:
    if issubclass(kind, np.ndarray | np.generic | list | tuple | int | float | None):
        return _Host()
    for module, array_class, framework in (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
        if issubclass(kind, getattr(sys.modules.get(module), array_class, ())):
            made: Framework = _the(framework)
            return made
    return GENERIC


framework_of: Callable[[type], Framework] = functools.lru_cache(maxsize=256)(_framework_of)


_modules = sys.modules
_NO_STREAM = types.SimpleNamespace(ptr=0)


class _Current:
    """The cheapest way to each framework's current stream, as every launch looks whether it is the default one.

    Until a framework has started CUDA, these two methods stand in. Then each gives way to the framework's C function.
    """

    def __init__(self) -> None:
        self.started: dict[Framework, None] = {}
        self.torch_handle: Callable[[int], int] = self._before_torch
        self.cupy_stream: Callable[[int], Any] = self._before_cupy

    def _before_torch(self, ordinal: int) -> int:
        # Asking any earlier would start CUDA on torch's default GPU.
        if "torch.cuda" not in _modules or not getattr(_modules["torch.cuda"], "_initialized", False):
            return 0
        self.started[_the(_Torch)] = None
        self.torch_handle = _the(_Torch).current_handle
        return int(self.torch_handle(ordinal))

    def _before_cupy(self, ordinal: int) -> Any:
        if "cupy" not in _modules or not hasattr(getattr(_modules["cupy"], "cuda", None), "get_current_stream"):
            return _NO_STREAM
        self.started[_the(_CuPy)] = None
        self.cupy_stream = _modules["cupy"].cuda.get_current_stream
        return self.cupy_stream(ordinal)


current = _Current()


def current_streams(device: Device) -> list[Stream]:
    """The current stream of each framework that has started CUDA."""
    current.torch_handle(device.ordinal)
    current.cupy_stream(device.ordinal)
    return [framework.stream(device) for framework in list(current.started)]


def capturing_stream(device: Device) -> Stream | None:
    """A framework's current stream that is being captured, as inside `torch.cuda.graph`. The default one never is."""
    if current.torch_handle(device.ordinal) and (stream := _the(_Torch).stream(device))._capturing():
        return stream
    if current.cupy_stream(device.ordinal).ptr and (stream := _the(_CuPy).stream(device))._capturing():
        return stream
    return None


def side_streams(device: Device) -> list[Stream]:
    """Every stream of torch's own."""
    current.torch_handle(device.ordinal)
    return [stream for framework in list(current.started) for stream in framework.side_streams(device)]
