"""The NVRTC library: its version, its targets, and one compilation.

It is opened by its path in our wheel. cuda.bindings would take whichever NVRTC the process had loaded first, such as
the version 12 of a CUDA 12 torch, and the cache keys would then depend on the order of imports.
"""

import ctypes
import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rtkernels.errors import CompileError

INSTALL_HINT = 'install it with: pip install "cuda-toolkit[nvrtc,cudart,cccl,crt]>=13,<14"'


@dataclass(frozen=True)
class Output:
    cubin: bytes
    ptx: str
    log: str
    lowered: tuple[str, ...]
    """The mangled form of each name expression."""


def compile_source(
    source: bytes, headers: Mapping[str, bytes], options: Sequence[str], expressions: Sequence[str] = ()
) -> Output:
    program = ctypes.c_void_p()
    texts, names = _strings(list(headers.values())), _strings(list(headers))
    _call("nvrtcCreateProgram", ctypes.byref(program), source, b"rtkernels-main.cu", len(headers), texts, names)
    try:
        for expression in expressions:
            _call("nvrtcAddNameExpression", program, expression.encode())
        # NVRTC's own cache would start the driver, and write outside the folders that users configure.
        flags = _strings([*options, "--no-cache"])
        status = _library().nvrtcCompileProgram(program, len(flags), flags)
        log = _text(program, "ProgramLog").strip()
        if status:
            raise CompileError(_status_name(status), log)
        lowered = tuple(_lowered_name(program, expression) for expression in expressions)
        return Output(_fetch(program, "CUBIN"), _text(program, "PTX"), log, lowered)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


@functools.cache
def version() -> str:
    """The full build, as in "13.0.88 CL-36424714". nvrtcVersion gives only 13.0, but PTX opens with all of it."""
    try:
        ptx = compile_source(b"", {}, []).ptx
    except CompileError as error:
        raise CompileError(f"{error}: {error.log}" if error.log else str(error), error.log) from None
    release, build = re.search(r", V([\d.]+)", ptx), re.search(r"Build ID: (\S+)", ptx)
    if not (release and build):
        raise CompileError(f"can't read NVRTC's version from its output:\n{ptx}")
    return f"{release[1]} {build[1]}"


@functools.cache
def architectures() -> tuple[str, ...]:
    count = ctypes.c_int()
    _call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("nvrtcGetSupportedArchs", numbers)
    return tuple(f"sm_{number}" for number in numbers)


def check_architecture(arch: str) -> None:
    if not re.fullmatch(r"sm_\d+[af]?", arch) or arch.rstrip("af") not in architectures():
        raise ValueError(f"NVRTC {version()} has no architecture {arch!r}; it knows {', '.join(architectures())}")


def wheel_file(name: str) -> Path | None:
    """A file of NVIDIA's CUDA 13 wheels, which all install into one folder."""
    return next(filter(Path.exists, (Path(entry, "nvidia/cu13", name).absolute() for entry in sys.path)), None)


@functools.cache
def library_path() -> str:
    if path := wheel_file("lib/libnvrtc.so.13"):
        return str(path)
    from cuda.pathfinder import load_nvidia_dynamic_lib  # conda's, or a toolkit's

    try:
        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except RuntimeError as error:
        raise CompileError(f"NVRTC was not found ({error}); {INSTALL_HINT}") from error


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        for builtins in Path(library_path()).parent.glob("libnvrtc-builtins.so.*.*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens this by its bare name, and 13.0 doesn't look beside itself
        library = ctypes.CDLL(library_path())
    except OSError as error:
        raise CompileError(f"NVRTC could not be loaded ({error}); {INSTALL_HINT}") from error
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if major.value < 13:
        raise CompileError(
            f"{library_path()} is NVRTC {major.value}.{minor.value}, perhaps loaded by another library, and rtkernels "
            f"needs 13. The two can share a process; {INSTALL_HINT}"
        )
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def _call(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        raise CompileError(f"{function} failed with {_status_name(status)}")


def _status_name(status: int) -> str:
    return str(_library().nvrtcGetErrorString(status).decode())


def _strings(items: Sequence[str | bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(items))(*map(os.fsencode, items))


def _lowered_name(program: ctypes.c_void_p, expression: str) -> str:
    name = ctypes.c_char_p()
    _call("nvrtcGetLoweredName", program, expression.encode(), ctypes.byref(name))
    return (name.value or b"").decode()


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _call(f"nvrtcGet{what}", program, buffer)
    return buffer.raw


def _text(program: ctypes.c_void_p, what: str) -> str:
    return _fetch(program, what).rstrip(b"\0").decode(errors="replace")
