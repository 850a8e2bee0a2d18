"""Check the GPU, the driver, NVRTC, the headers, the cache and the debug tools, and say how to mend what is missing."""

import argparse
import json
import os
import tempfile
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pynvml

from rtkernels import RtkernelsError, build_tree, settings, to_device
from rtkernels.debug.nvidia import toolkit
from rtkernels.dispatch.registry import variants_for
from rtkernels.errors import CompileError, NoDeviceError
from rtkernels.jit import cache, headers, nvrtc
from rtkernels.runtime import driver
from rtkernels.runtime.device import get_device

_DRIVER_MEND = "install NVIDIA's driver, 580 or later; in a container, start it with --gpus all"


class Finding(NamedTuple):
    state: str
    """"ok"; "absent" where rtkernels works without it; "broken" where it doesn't."""
    found: str
    mend: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    checks: dict[str, Callable[[], Finding]] = {
        "driver": _driver,
        "gpu": _gpu,
        "nvrtc": _nvrtc,
        "headers": _headers,
        "cccl": _cccl,
        "cache": _cache,
        "kernels": _kernels,
        **{tool: partial(_tool, tool) for tool in toolkit.MENDS},
    }
    findings = {name: _attempt(check) for name, check in checks.items()}
    healthy = all(finding.state != "broken" for finding in findings.values())
    if args.json:
        print(json.dumps({"ok": healthy, "checks": {name: finding._asdict() for name, finding in findings.items()}}))
    else:
        for name, finding in findings.items():
            print(f"{finding.state:7} {name:18} {finding.found}")
            if finding.mend:
                print(f"{'':26} mend: {finding.mend}")
    return 0 if healthy else 1


def _attempt(check: Callable[[], Finding]) -> Finding:
    try:
        return check()
    except NoDeviceError as error:
        return Finding("absent", f"{error}; host arrays use the CPU", _DRIVER_MEND)
    except (RtkernelsError, ValueError, OSError) as error:
        return Finding("broken", str(error))


def _driver() -> Finding:
    driver.start()
    major, minor = divmod(driver.call(driver.cu.cuDriverGetVersion) // 10, 100)
    try:
        pynvml.nvmlInit()
        release = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        release = "unknown release"
    found = f"{release}, for CUDA {major}.{minor}"
    return Finding("ok", found) if major >= 13 else Finding("broken", f"{found}; CUDA 13 is needed", _DRIVER_MEND)


def _gpu() -> Finding:
    """CUDA is asked, and not NVML, which ignores CUDA_VISIBLE_DEVICES and has no memory figures for some GPUs."""
    driver.start()
    findings = [_attempt(partial(_one_gpu, ordinal)) for ordinal in range(driver.call(driver.cu.cuDeviceGetCount))]
    state = "ok" if all(finding.state == "ok" for finding in findings) else "broken"
    mend = "" if state == "ok" else "free its memory, or hide it with CUDA_VISIBLE_DEVICES"
    return Finding(state, "; ".join(finding.found for finding in findings), mend)


def _one_gpu(ordinal: int) -> Finding:
    device = get_device(ordinal)
    with device:
        identity = uuid.UUID(bytes=driver.call(driver.cu.cuDeviceGetUuid, device.handle).bytes)
        free, total = driver.call(driver.cu.cuMemGetInfo)
    found = f"{device} {device.name}, {device.arch}, {device.sm_count} SMs, GPU-{identity}"
    found += f", {free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
    try:
        if to_device([1, 2, 3], device=str(device)).numpy().tolist() != [1, 2, 3]:
            return Finding("broken", f"{found}, but an array came back from it changed")
    except RtkernelsError as error:
        return Finding("broken", f"{found}, but no array could be allocated and read back: {error}")
    return Finding("ok", found)


def _nvrtc() -> Finding:
    return Finding("ok", f"{nvrtc.version()}, in {nvrtc.library_path()}, for {' '.join(nvrtc.architectures())}")


def _headers() -> Finding:
    folder, version = headers.runtime()
    return _compiles(b"#include <cuda_bf16.h>\n#include <cuda_fp8.h>", [folder], f"{version}, in {folder}")


def _cccl() -> Finding:
    folders, versions = headers.hosted()
    if not folders:
        return Finding("absent", "only your own kernels may need it, for standard headers and CUB", nvrtc.INSTALL_HINT)
    found = f"{versions['cccl']}, in {folders[0]}"
    finding = _compiles(b"#include <cuda/std/cstdint>\n#include <mma.h>", folders, found)
    return finding if finding.state == "ok" else finding._replace(state="absent")


def _compiles(source: bytes, folders: Sequence[Path], found: str) -> Finding:
    try:
        nvrtc.compile_source(source, {}, [f"-I{folder}" for folder in folders])
    except CompileError as error:
        problem = (error.log or str(error)).splitlines()[0]
        return Finding("broken", f"{found}, but they don't compile: {problem}", nvrtc.INSTALL_HINT)
    return Finding("ok", found)


def _cache() -> Finding:
    folder = settings.cache_dir()
    places = [f"{len(list(cache.entries(place)))} entries in {place}" for place in (folder, *settings.prebuilt_dirs())]
    found = "; prebuilt: ".join(places) + ("; compiling is forbidden" if settings.compile_forbidden() else "")
    if missing := next((place for place in settings.prebuilt_dirs() if not place.is_dir()), None):
        state = "broken" if settings.compile_forbidden() else "absent"
        return Finding(state, f"{found}; {missing} is no folder", "correct RTKERNELS_PREBUILT_DIRS")
    try:
        with tempfile.TemporaryFile(
            dir=next(place for place in (folder, *folder.absolute().parents) if place.exists())
        ) as file:
            os.write(file.fileno(), b"?")
    except OSError as error:
        return Finding(
            "absent", f"{found}; not writable ({error.strerror})", "set RTKERNELS_CACHE_DIR to a writable folder"
        )
    return Finding("ok", found)


def _kernels() -> Finding:
    device = get_device()
    variants = variants_for(device.arch)
    built = sum(variant.kernel._program.cached(device.arch) is not None for variant in variants)
    log_probs, token_ids = to_device([[-1.0, -2.0]], "float32"), to_device([[5, 6]], "int32")
    if build_tree(log_probs, token_ids, 2).numpy().tokens.tolist() != [0, 5, 6]:
        return Finding("broken", f"a small tree came out wrong on {device}")
    mend = "" if built == len(variants) else "`rtkernels warmup` builds the rest, so that no first call stalls"
    return Finding(
        "ok", f"a small tree came out right on {device}; {built} of {len(variants)} kernels were cached", mend
    )


def _tool(name: str) -> Finding:
    if path := toolkit.find_tool(name):
        return Finding("ok", path)
    return Finding("absent", "only needed for debugging", toolkit.MENDS[name])
