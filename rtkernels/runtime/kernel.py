"""Kernel: anyone's CUDA source, compiled when first needed and launched with checked arguments."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from rtkernels.jit.program import Defines, Program, StrPath
from rtkernels.runtime import arguments
from rtkernels.runtime.device import Device, architecture, get_device
from rtkernels.runtime.launch import Dimensions, Function, Launch, load
from rtkernels.runtime.layout import Layout
from rtkernels.runtime.observers import Access
from rtkernels.runtime.operands import Operands
from rtkernels.runtime.stream import named_stream
from rtkernels.runtime.submit import Footprint, submit

_NOT_ARRAYS = (int, float, bytes, ctypes.c_void_p)
_MAX_LAUNCHES = 256


class Kernel:
    """The `__global__` function `entry` of the file `path`. A template is named with its arguments: "scale<float>".

    The file and its includes are read now, and compiled at the first launch unless a cache has them.
    """

    def __init__(
        self,
        path: StrPath,
        entry: str,
        defines: Defines | None = None,
        include_dirs: Sequence[StrPath] = (),
        options: Sequence[str] = (),
    ) -> None:
        if not isinstance(entry, str) or not entry.strip():
            raise ValueError(f"entry is {entry!r}; it should be a kernel's name, such as 'scale<float>'")
        self._program = Program(path, entry, defines, include_dirs, options)
        self._functions: dict[Device, Function] = {}
        self._written: list[bool] | None = None
        self._launches: dict[object, _UserLaunch] = {}
        """Checked and packed, for calls that repeat. They hold addresses, and keep no array alive."""

    def compile(self, arch: str | None = None) -> bytes:
        """Build now, through the cache, and return the CUBIN. With `arch`, as in "sm_90a", no GPU is needed."""
        return self._program.binary(get_device().arch if arch is None else architecture(arch)).cubin

    def launch(
        self,
        grid: Dimensions,
        block: Dimensions,
        *args: Any,
        shared_bytes: int = 0,
        cluster: Dimensions | None = None,
        stream: Any = None,
        pdl: bool = False,
    ) -> None:
        """Launch asynchronously. A `const T*` parameter counts as read, and a `T*` as written."""
        operands = self._operands(args)
        key = _launch_key((grid, block, shared_bytes, cluster, pdl), args, operands)
        launch = self._launches.get(key)
        if launch is None:
            launch, operands = self._check(grid, block, args, shared_bytes, cluster, pdl, stream, operands)
            if key is not None:
                if len(self._launches) >= _MAX_LAUNCHES:
                    self._launches.clear()
                self._launches[key] = launch
        operands.pass_on_stream_owner()
        submit(launch, operands, operands.stream(stream, launch.function.device))

    def prepare(
        self,
        grid: Dimensions,
        block: Dimensions,
        *args: Any,
        shared_bytes: int = 0,
        cluster: Dimensions | None = None,
        pdl: bool = False,
    ) -> "PreparedLaunch":
        """Check and pack the arguments once. The result keeps the arrays alive, and each call of it launches."""
        launch, operands = self._check(grid, block, args, shared_bytes, cluster, pdl, None, self._operands(args))
        operands.pass_on_stream_owner()
        return PreparedLaunch(launch, operands)

    def __repr__(self) -> str:
        return f"<Kernel {self._program.entry} of {self._program.path}>"

    def _function(self, device: Device) -> Function:
        if device not in self._functions:
            self._functions[device] = load(self._program.binary(device.arch), device)
        return self._functions[device]

    def _operands(self, args: Sequence[Any]) -> Operands:
        written = self._written if self._written and len(self._written) == len(args) else [True] * len(args)
        return Operands([None if isinstance(arg, _NOT_ARRAYS) else arg for arg in args], written)

    def _check(
        self,
        grid: Dimensions,
        block: Dimensions,
        args: Sequence[Any],
        shared_bytes: int,
        cluster: Dimensions | None,
        pdl: bool,
        stream: Any,
        operands: Operands,
    ) -> tuple["_UserLaunch", Operands]:
        function = self._function(_device_of(operands, stream))
        arguments.check_count(function.binary, args)
        if self._written is None:  # the first launch: only the arrays could tell which GPU to compile for
            self._written = [parameter.passing == "pointer" for parameter in function.binary.parameters]
            operands = self._operands(args)
        packed = arguments.pack(function.binary, args, operands)
        launch = _UserLaunch(function, grid, block, packed, shared_bytes, cluster, pdl)
        launch.describe = functools.partial(self._accesses, operands.pointers, operands.layouts)
        return launch, operands

    def _accesses(self, pointers: Sequence[int], layouts: Sequence[Layout | None]) -> list[Access]:
        each = zip(self._argument_names, pointers, layouts, self._written or (), strict=True)
        return [Access(name, ptr, layout, written) for name, ptr, layout, written in each if layout]

    @functools.cached_property
    def _argument_names(self) -> list[str]:
        """For reports. The compiler doesn't tell names, so they come from the source where that is plain."""
        count, name = len(self._written or ()), re.sub(r"<.*", "", self._program.entry).rpartition("::")[2]
        text = b"".join(self._program.sources.texts.values()).decode(errors="replace")
        found = re.search(rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^()]*)\)", text)
        names = re.findall(r"[\w>*&]\W*?\b(\w+)\s*(?:,|$)", found[1].strip()) if found else []
        return [f"argument {i} ({names[i]})" if len(names) == count else f"argument {i}" for i in range(count)]


class _UserLaunch(Launch):
    describe: Callable[[], list[Access]]
    _described: list[Access] | None = None

    def accesses(self) -> Sequence[Access]:
        if self._described is None:
            self._described = self.describe()
        return self._described


def _launch_key(geometry: tuple[Any, ...], args: Sequence[Any], operands: Operands) -> object:
    """All that decides a launch, or None if it has no array to fix its GPU, or an argument that may change."""
    values: list[object] = []
    for arg, layout in zip(args, operands.layouts, strict=True):
        if layout is None:
            if type(arg) not in (int, float, bool, bytes, type(None)):
                return None
            values.append(repr(arg))  # which, unlike ==, tells 1 from 1.0 and 0.0 from -0.0
    return (repr(geometry), *operands.pointers, *operands.layouts, *values) if len(values) < len(args) else None


def _device_of(operands: Operands, stream: Any) -> Device:
    ordinals = {layout.ordinal for layout in operands.layouts if layout}
    if len(ordinals) > 1:
        raise ValueError(f"the arguments lie on several GPUs, {sorted(ordinals)}; they should share one")
    if ordinals:
        return get_device(ordinals.pop())
    named = named_stream(stream, None)
    return named._device if named else get_device()


class PreparedLaunch:
    """What `Kernel.prepare` returns. `launch()` or `launch(stream)` runs it."""

    __slots__ = ("_device", "_footprint", "_launch")

    def __init__(self, launch: _UserLaunch, footprint: Footprint) -> None:
        self._launch, self._footprint, self._device = launch, footprint, launch.function.device

    def __call__(self, stream: Any = None) -> None:
        submit(self._launch, self._footprint, self._footprint.stream(stream, self._device))
