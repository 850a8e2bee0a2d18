"""Compile the library's kernels, or those of the given files, into the cache. With --arch, no GPU is needed."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from rtkernels import settings
from rtkernels.dispatch.operation import integer
from rtkernels.dispatch.registry import ARCHITECTURES, variants_for
from rtkernels.errors import CompileError, NoDeviceError
from rtkernels.jit import cache, nvrtc
from rtkernels.jit.binary import Binary
from rtkernels.jit.program import Program
from rtkernels.runtime import driver
from rtkernels.runtime.device import architecture, get_device

Job = tuple[Program, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE.cuh", help="build every kernel that these define or instantiate")
    add(
        "--arch",
        nargs="+",
        action="extend",
        help=f"such as sm_90a, or 'all' for {' '.join(ARCHITECTURES)} (default: this machine's GPUs)",
    )
    add("--cache-dir", type=Path, metavar="D", help="where entries go (default: the user's cache)")
    add_source_arguments(parser)
    add("-j", dest="jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N", help="compile N at once")


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-I", dest="include_dirs", action="append", default=[], metavar="DIR", help="an include folder")
    add("-D", dest="defines", action="append", default=[], metavar="NAME[=VALUE]", help="a define")
    add("--option", dest="options", action="append", default=[], help="an NVRTC option, as in --option=--use_fast_math")
    add("--kernel", dest="kernels", action="append", metavar="NAME", help="only this kernel, such as 'scale<float>'")


def check_source_arguments(args: argparse.Namespace) -> None:
    if not args.files and (args.kernels or args.defines or args.include_dirs or args.options):
        raise ValueError("--kernel, --option, -D and -I are for your own files; name one")


def user_program(args: argparse.Namespace, path: Path, entry: str) -> Program:
    defines = {
        name: value if equals else None for name, equals, value in (text.partition("=") for text in args.defines)
    }
    return Program(path, entry, defines, args.include_dirs, args.options)


def run(args: argparse.Namespace) -> int:
    integer("-j", args.jobs, 1, 4096)
    archs = architectures(args.arch)
    check_source_arguments(args)
    folder = (args.cache_dir or settings.cache_dir()).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    warmup = _Warmup(folder, args.jobs)
    if args.files:
        warmup.build(_user_jobs(args, archs, warmup))
    else:
        warmup.build((variant.kernel._program, arch) for arch in archs for variant in variants_for(arch))

    if args.json:
        entries = sorted(warmup.entries, key=lambda entry: (entry["arch"], entry["kernel"]))
        print(json.dumps({**warmup.counts, "entries": entries}))
    else:
        counts = ", ".join(f"{count} {name}" for name, count in warmup.counts.items())
        print(f"{counts}, for {' '.join(archs)}, in {folder}")
    return 1 if warmup.counts["failed"] else 0


class _Warmup:
    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self.threads = folder, threads
        self.counts = {"compiled": 0, "cached": 0, "failed": 0}
        self.entries: list[dict[str, str]] = []

    def build(self, jobs: Iterable[Job]) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        console = Console(stderr=True)
        pool = ThreadPoolExecutor(self.threads)  # NVRTC releases the GIL
        try:
            unique = {program.key(arch): (program, arch) for program, arch in jobs}
            futures = [pool.submit(self.fetch, *job) for job in unique.values()]
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
                for future in progress.track(as_completed(futures), len(futures), description="Compiling"):
                    try:
                        self.record(*future.result())
                    except CompileError as error:
                        self.fail(error)
        finally:
            pool.shutdown(cancel_futures=True)

    def fetch(self, program: Program, arch: str) -> tuple[Binary, str]:
        if binary := cache.load(self.folder, program.key(arch)):
            cache.mark_used(self.folder, binary.key)
            return binary, "cached"
        binary = program.compile(arch)
        cache.store(self.folder, binary)
        return binary, "compiled"

    def record(self, binary: Binary, how: str) -> None:
        self.counts[how] += 1
        path = cache.entry_path(self.folder, binary.key)
        self.entries.append(
            {"kernel": binary.entry or binary.file, "arch": binary.arch, "key": binary.key, "path": str(path)}
        )

    def fail(self, error: CompileError) -> None:
        self.counts["failed"] += 1
        print(error, file=sys.stderr)


def _user_jobs(args: argparse.Namespace, archs: list[str], warmup: _Warmup) -> list[Job]:
    jobs = []
    for path in args.files:
        whole = user_program(args, path, "")
        for arch in archs:
            try:
                names = args.kernels or whole.compile(arch).kernels
            except CompileError as error:
                warmup.fail(error)
                continue
            if not names:
                warmup.record(*warmup.fetch(whole, arch))
                print(
                    f"{path} compiles for {arch}, but has no kernel to prebuild. "
                    "Name a template's instances, as in --kernel 'scale<float>'.",
                    file=sys.stderr,
                )
            jobs += [(user_program(args, path, name), arch) for name in names]
    return jobs


def architectures(asked: list[str] | None) -> list[str]:
    if asked is None:
        try:
            driver.start()
        except NoDeviceError as error:
            raise ValueError(f"{error}, so say what to build for, as in --arch sm_90a") from None
        asked = [get_device(ordinal).arch for ordinal in range(driver.call(driver.cu.cuDeviceGetCount))]
    names = [name for item in asked for name in (ARCHITECTURES if item == "all" else item.split(","))]
    for name in names:
        if name.endswith((".cuh", ".cu")):
            raise ValueError(f"--arch took {name} for an architecture; name files before it")
        nvrtc.check_architecture(name)
        if int(name[3:].rstrip("af")) < 80:
            raise ValueError(f"--arch is {name}; rtkernels needs sm_80 or later")
    return list(dict.fromkeys(map(architecture, names)))
