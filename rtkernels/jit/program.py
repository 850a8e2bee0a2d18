"""A kernel's sources and compiler settings: all that decides its CUBIN, and so its cache key."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from rtkernels import settings
from rtkernels.errors import CompileError, CompileForbiddenError
from rtkernels.jit import cache, headers, nvrtc, reflection, targets
from rtkernels.jit.binary import Binary
from rtkernels.jit.sources import Sources, readable

StrPath = str | os.PathLike[str]
Defines = Mapping[str, str | int | float | bool | None]

_OPTIONS = ("--generate-line-info", "--no-source-include", "--ptxas-options=-v")
_DEFINE = re.compile(r"\s*(-D|-U|--(un)?define-macro)")
# Options that make NVRTC, or a tool that it passes them to, read a file or choose the architecture.
_RESERVED = re.compile(
    r"(^|[\s=,\"'])-(I|-?(include|sys_include|pre.?include|(create|use).pch|use-bundled|optf|options-file"
    r"|arch|gpu-architecture|gpu-name))"
)
# In the key, but not given to NVRTC. NVIDIA's headers must find their neighbours, and the user's lie in no folder as
# far as NVRTC knows. A precompiled header is state from another compile, which the key doesn't cover.
_LEFT_OUT = re.compile(r"--no-source-include|\s*--?pch")
_FOR_A_TOOL = re.compile(r"\s*(-X[a-z]+|--?[a-z]+-options)")
_EXPLICIT_INSTANTIATION = re.compile(rb"\btemplate\s+(?!\s|<)")
_HOST_CODE = re.compile(
    r"considered a host|host (functions|variables) are not allowed|kernel launch|function main|__host__ function"
    r'|identifier "(cu(da|blas|dnn)?[A-Z]\w+|exit|fopen|fprintf|stderr|stdout|FILE|s?rand)" is undefined'
    r'|source file "([iof]+stream|sstream|string|vector|\w*map|\w*set|chrono|thread|mutex|random|stdexcept'
    r'|unistd\.h|time\.h|omp\.h|ctime|sys/.*|cublas.*|cudnn.*|(torch|ATen|c10|pybind11)/.*)"'
)


class Program:
    """The sources are read here, once. With an empty `entry` the binary only lists the file's kernels."""

    def __init__(
        self,
        path: StrPath,
        entry: str,
        defines: Defines | None = None,
        include_dirs: Sequence[StrPath] = (),
        options: Sequence[str] = (),
    ) -> None:
        if isinstance(include_dirs, str | os.PathLike) or isinstance(options, str):
            raise TypeError("include_dirs and options should be lists, even of one item")
        self.include_dirs = [Path(folder).absolute() for folder in include_dirs]
        for folder in self.include_dirs:
            if not folder.is_dir():
                raise ValueError(f"the include folder {folder} doesn't exist")
        macros = [f"-D{name}={_macro_text(name, value)}" for name, value in sorted((defines or {}).items())]
        for option in (*macros, *options):
            if "__has_include" in option or (_RESERVED.search(option) and not _DEFINE.match(option)):
                raise ValueError(
                    f"the option {option!r} would escape the cache key; use include_dirs= and #include for headers, "
                    "and leave the architecture to the device"
                )
        standards = [option for option in options if option.lstrip(" -").startswith("std")]
        self.path = Path(path).absolute()
        self.entry = _tidy(entry)
        self.options = (*_OPTIONS, *(() if standards else ("--std=c++20",)), *macros, *options)
        self.sources = Sources(self.path, self.include_dirs, "".join(standards).endswith(("03", "11", "14")))
        self._in_library = self.path.is_relative_to(settings.CUDA_SRC)
        self._units: dict[tuple[str, bool], _Unit] = {}

    def with_entry(self, entry: str) -> "Program":
        """Another kernel of the same sources."""
        other = copy.copy(self)
        other.entry = _tidy(entry)
        return other

    def key(self, arch: str) -> str:
        return next(self.keys(arch))

    def keys(self, arch: str) -> Iterator[str]:
        """One for each environment in which the kernel may have been compiled."""
        return (unit.key(self.entry) for unit in self._attempts(arch))

    def file_key(self, arch: str) -> tuple[Path, str]:
        """Equal for all kernels of one file, compiled alike."""
        return self.path.resolve(), next(self._attempts(arch)).key("")

    def binary(self, arch: str) -> Binary:
        """From a cache if one has it, else compiled and cached."""
        if binary := self.cached(arch) or self._find_by_another_name(arch):
            return binary
        if settings.compile_forbidden():
            ours = "" if self._in_library else f" {self.path} --kernel '{self.entry}'"
            raise CompileForbiddenError(
                f"{self.entry} of {self.path} for {arch} (key {self.key(arch)}) is in no cache, and "
                "RTKERNELS_NO_COMPILE forbids compiling it. "
                f"Build it ahead with `python -m rtkernels.warmup{ours} --arch {arch}`."
            )
        binary = self.compile(arch)
        cache.remember(binary)
        return binary

    def compile(self, arch: str) -> Binary:
        unit, output = self._run_compiler(arch)
        symbol, probe = output.lowered or ("", "")
        return Binary(
            key=unit.key(self.entry),
            file=self.sources.main,
            entry=self.entry,
            arch=arch,
            compiler=nvrtc.version(),
            symbol=symbol,
            parameters=reflection.parameters(probe),
            resources=reflection.resources(output.log, symbol),
            pdl_wait=reflection.holds_pdl_wait(output.ptx, symbol),
            kernels=() if self.entry else reflection.kernel_names(output.ptx),
            cubin=output.cubin,
        )

    def aliases(self, binary: Binary) -> list[Binary]:
        """The entry again under the compiler's name for the kernel, if that differs. Any spelling leads to that one."""
        if self._in_library or not self.entry:
            return []
        names = [_tidy(name) for name in reflection.spellings(binary.symbol)]
        return [] if self.entry in names else [self._renamed(binary, names[-1])]

    def _renamed(self, binary: Binary, entry: str) -> Binary:
        """A binary of this program's kernel, as if it had been asked for by `entry`, another spelling of its name."""
        other = self.with_entry(entry)
        key = dict(zip(self.keys(binary.arch), other.keys(binary.arch), strict=True))[binary.key]
        return dataclasses.replace(binary, key=key, entry=other.entry)

    def cached(self, arch: str) -> Binary | None:
        """A CUBIN for an earlier GPU serves only if it was prebuilt, or if compiling a better one is forbidden."""
        for target in targets.compatible(arch):
            if target.rstrip("af") == arch.rstrip("af") or settings.compile_forbidden():
                find = cache.find
            elif cache.has_prebuilt():
                find = cache.find_prebuilt
            else:
                break
            if binary := next(filter(None, map(find, self.keys(target))), None):
                return binary
        return None

    def _find_by_another_name(self, arch: str) -> Binary | None:
        """`warmup` files put<half, 1 + 1> as put<__half, 2>. NVRTC's front end, which makes no code, tells that."""
        if self._in_library or not self.entry:
            return None
        forbidden = settings.compile_forbidden()
        if not (forbidden or any(map(_EXPLICIT_INSTANTIATION.search, self.sources.texts.values()))):
            return None
        with contextlib.suppress(CompileError):
            symbol = self._run_compiler(arch, "--fdevice-syntax-only")[1].lowered[0]
            for other in map(self.with_entry, reflection.spellings(symbol)):
                if (found := other.cached(arch)) and found.symbol == symbol:
                    binary = other._renamed(found, self.entry)
                    if not forbidden:
                        cache.remember(binary)
                    return binary
        return None

    def _attempts(self, arch: str, freestanding_first: bool = False) -> Iterator["_Unit"]:
        """The environments to try, the likelier first. A source that is right in either one compiles."""
        for hosted in (False, True) if freestanding_first or not self.sources.hosted_headers else (True, False):
            if hosted and (self._in_library or not headers.hosted()[0]):
                continue
            if (arch, hosted) not in self._units:
                self._units[arch, hosted] = _Unit(self.sources, self.options, arch, hosted)
            unit = self._units[arch, hosted]
            if hosted or self._in_library or not unit.sources.needs_hosted:
                yield unit

    def _run_compiler(self, arch: str, *more_options: str) -> tuple["_Unit", nvrtc.Output]:
        nvrtc.check_architecture(arch)
        expressions = (self.entry, reflection.probe_expression(self.entry)) if self.entry else ()
        errors: dict[bool, CompileError] = {}
        for unit in self._attempts(arch, freestanding_first=True):  # it is quicker, and fails early if it fails
            try:
                return unit, unit.run(reflection.PROBE, more_options, expressions)
            except CompileError as error:
                errors[unit.hosted] = error
        if True in errors and False in errors and _is_missing_file(errors[False]):
            del errors[False]  # it stopped short of the real error
        raise self._explained(min(errors.values(), key=lambda error: error.log.count("error")), arch)

    def _explained(self, error: CompileError, arch: str) -> CompileError:
        log = readable(error.log)
        if log.startswith("__nv_name_map"):
            problem = f"has no kernel {self.entry!r} (a template needs its arguments, as in 'scale<float>')"
            return CompileError(f"{self.path} {problem}:\n{log}", log)
        message = f"{self.path} doesn't compile for {arch} ({error}):\n{log}"
        if _HOST_CODE.search(log):
            message += (
                "\nThis is host code, and NVRTC compiles only device code. Move it to another file, or put it and its "
                "includes under `#ifndef __CUDACC_RTC__`. Mark what kernels use as __device__."
            )
        elif _is_missing_file(error) and not headers.hosted()[0]:
            message += f"\nCCCL, which the standard headers need too, was not found; {nvrtc.INSTALL_HINT}"
        return CompileError(message, log)


class _Unit:
    """The sources as they are for one architecture and one environment (headers.py)."""

    def __init__(self, sources: Sources, options: Sequence[str], arch: str, hosted: bool) -> None:
        self.sources, self.options, self.arch, self.hosted = sources, options, arch, hosted
        if sources.computed:  # preprocess until NVRTC asks for no file that we haven't read
            self.sources = sources.copy()
            while self.sources.answer(self._preprocess()):
                pass

    def key(self, entry: str) -> str:
        recipe = [self.sources.main, self._digests, entry, self.options, self.arch]
        recipe += [nvrtc.version(), headers.runtime()[1], *([headers.hosted()[1]] if self.hosted else [])]
        return xxhash.xxh3_128_hexdigest(json.dumps(recipe, sort_keys=True).encode())

    def run(self, ending: bytes, more_options: Sequence[str] = (), expressions: Sequence[str] = ()) -> nvrtc.Output:
        source, texts = self.sources.for_compiler(self.hosted)
        folders = headers.hosted()[0] if self.hosted else [headers.runtime()[0]]
        options = [option for option in self.options if not _LEFT_OUT.match(option)]
        options += headers.HOSTED_OPTIONS if self.hosted else ()
        options += [*more_options, f"--gpu-architecture={self.arch}", *(f"-I{folder}" for folder in folders)]
        return nvrtc.compile_source(source + ending, texts, options, expressions)

    @functools.cached_property
    def _digests(self) -> dict[str, object]:
        tools = [xxhash.xxh3_128_hexdigest(Path(name).read_bytes()) for name in _files_for_tools(self.options)]
        return self.sources.digests() | ({"/tools": tools} if tools else {})

    def _preprocess(self) -> str:
        try:
            return self.run(b"#error the end\n").log
        except CompileError as error:
            return error.log


def _files_for_tools(options: Sequence[str]) -> Iterator[str]:
    """The files that options name to ptxas and NVRTC's other tools, as `-Xptxas=--apply-controls=tuned.bin` does."""
    for before, option in itertools.pairwise(options):
        if _FOR_A_TOOL.match(option) or _FOR_A_TOOL.fullmatch(before):
            words = (
                word for part in option.split(",") for word in (*re.split(r"[\s=]", part), part.rpartition("=")[2])
            )
            yield from filter(os.path.isfile, dict.fromkeys(word.strip("\"'@") for word in words))


def _is_missing_file(error: CompileError) -> bool:
    return "open source file" in error.log


def _macro_text(name: str, value: str | int | float | bool | None) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name):
        raise ValueError(f"the define {name!r} is not a macro name")
    return "1" if value is None else str(int(value) if isinstance(value, bool) else value)


def _tidy(entry: str) -> str:
    """One spelling for `f<int, 4>` and `f<int,4>`, so that they share a cache entry."""
    return re.sub(r"\s*([<>,*&]|::)\s*", r"\1", " ".join(entry.split()))
