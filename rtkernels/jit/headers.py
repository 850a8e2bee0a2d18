"""The headers that aren't the user's: NVIDIA's, whose versions stand for them in cache keys, and the standard ones.

NVRTC has no C or C++ library. As in the C++ standard, a source is compiled in one of two environments:

  freestanding  has only the CUDA runtime's headers and those in cuda_src/include. The library's kernels use it.
  hosted        adds CCCL, the CRT's headers, standard headers that forward to CCCL, and what nvcc includes unasked.
"""

import functools
import os
import re
from pathlib import Path

import xxhash

from rtkernels import settings
from rtkernels.errors import CompileError
from rtkernels.jit.nvrtc import INSTALL_HINT, wheel_file

FREESTANDING = re.compile(
    r"(builtin_types|cuComplex|cuda_(awbarrier|pipeline)(_primitives)?|cuda_(bf16|fp16|fp4|fp6|fp8|runtime|runtime_api)"
    r"|device_(launch_parameters|types)|(driver|library|surface|texture|vector)_types|math_constants|vector_functions)\.h"
)
"""The runtime's headers that, under NVRTC, include nothing from another package."""

HOSTED_OPTIONS = ("--device-as-default-execution-space",)
"""NVRTC refuses even the declaration of a host function, and <cuda.h> is full of them."""

# Any other file in NVIDIA's folders is read and hashed like the user's own, as every CUDA library installs there.
_VERSIONED_FOLDERS = ("cooperative_groups/", "crt/", "cub/", "cuda/", "nv/", "thrust/")

_FROM_CCCL = (
    "algorithm array atomic bit complex concepts functional iterator limits memory numbers numeric optional ratio span "
    "tuple type_traits utility variant"
)
_FORWARD = b"""
#if __has_include(<cuda/std/NAME>)
#include <cuda/std/NAME>
#else  // where CCCL 3.0 keeps <algorithm>
#include <cuda/std/__NAME_>
#endif
namespace std { using namespace ::cuda::std; }
"""
# The prelude puts the real functions of these names in std, where they hide CCCL's.
_ON_COMPLEX = "abs acos acosh asin asinh atan atanh cos cosh exp log log10 pow sin sinh sqrt tan tanh"
_FORWARD_FUNCTION = b"""
namespace std {
template <class T, class... More, class = typename T::value_type>
auto NAME(const T& z, const More&... more) { return ::cuda::std::NAME(z, more...); }
}
"""
# <cub/cub.cuh> includes CUB's host side too, which NVRTC can't compile. This is the rest.
_CUB_FOR_KERNELS = {
    "block": "adjacent_difference discontinuity exchange histogram load merge_sort radix_sort reduce scan store",
    "warp": "exchange load merge_sort reduce scan store",
    "thread": "load operators reduce store",
}
_FROM_C = "assert float inttypes limits math stdalign stdbool stddef stdint stdio stdlib string"
CCCL_BEHIND_STANDARD = tuple(f"cuda/std/{name}" for name in ("climits", "cstdint", *_FROM_CCCL.split()))
"""What the prelude and the standard headers include."""


@functools.cache
def runtime() -> tuple[Path, str]:
    """The folder of cuda_bf16.h and its kin, and their version."""
    if header := wheel_file("include/cuda_runtime_api.h"):
        folder = header.parent
    else:
        from cuda.pathfinder import find_nvidia_header_directory  # conda's, or a toolkit's

        if not (found := find_nvidia_header_directory("cudart")):
            raise CompileError(f"the CUDA runtime's headers were not found; {INSTALL_HINT}")
        folder = Path(found)
    return folder, _wheel_version(folder, "runtime") or _macro(folder / "cuda_runtime_api.h", "CUDART_VERSION")


@functools.cache
def hosted() -> tuple[tuple[Path, ...], dict[str, str]]:
    """The hosted environment's include folders, and by name the version of each part. Without CCCL there are none."""
    root = _folder_with("cccl/cuda/std/limits")
    if root is None:
        return (), {}
    cccl, crt = root / "cccl", _folder_with("crt/mma.h", root) or root
    versions = {
        "cccl": _wheel_version(root, "cccl") or _macro(cccl / "cuda/std/__cccl/version.h", "CCCL_VERSION"),
        "crt": _wheel_version(crt, "crt") or _digest(*map(Path.read_bytes, sorted(crt.glob("crt/*")))),
        "standard": _digest(*map(str.encode, (*HOSTED_OPTIONS, *standard())), *standard().values()),
    }
    return tuple(dict.fromkeys((cccl, runtime()[0], crt))), versions


@functools.cache
def standard() -> dict[str, bytes]:
    """The standard headers, by name. The prelude, which every hosted source gets, has what device code can use of C."""
    texts = {
        "rtkernels/prelude.cuh": (settings.CUDA_SRC / "prelude.cuh").read_bytes(),
        "initializer_list": b"",
        "new": b"",
    }
    for name in _FROM_C.split():
        texts[f"{name}.h"] = texts[f"c{name}"] = b""
    for name in _FROM_CCCL.split():
        texts[name] = _FORWARD.replace(b"NAME", name.encode())
    texts["complex"] += b"".join(_FORWARD_FUNCTION.replace(b"NAME", name.encode()) for name in _ON_COMPLEX.split())
    parts = [f"{scope}/{scope}_{name}" for scope, names in _CUB_FOR_KERNELS.items() for name in names.split()]
    texts["cub/cub.cuh"] = "".join(f"#include <cub/{part}.cuh>\n" for part in parts).encode()
    return texts


def is_versioned(name: str) -> bool:
    """Whether `#include <name>` finds a header that the key covers by a version, and not by its text."""
    if FREESTANDING.fullmatch(name):
        return (runtime()[0] / name).is_file()
    if name in standard():
        return bool(hosted()[0])
    inside = name.startswith(_VERSIONED_FOLDERS) and ".." not in name.split("/")
    return inside and any((folder / name).is_file() for folder in hosted()[0])


def _folder_with(header: str, *more: Path) -> Path | None:
    """A wheel's include folder, else a toolkit's. cuda.pathfinder may start a process to search, so it isn't asked."""
    if found := wheel_file(f"include/{header}"):
        return found.parents[header.count("/")]
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "include")
    return next((folder for folder in (*more, runtime()[0], toolkit) if (folder / header).is_file()), None)


def _wheel_version(include: Path, package: str) -> str:
    wheels = sorted((include / "../../..").glob(f"nvidia_cuda_{package}-*.dist-info"))
    return wheels[0].stem.rpartition("-")[2] if wheels else ""


def _macro(header: Path, name: str) -> str:
    number = re.search(rf"#\s*define\s+{name}\s+(\d+)", header.read_text(errors="replace"))
    if number is None:
        raise CompileError(f"{header} states no {name}; {INSTALL_HINT}")
    return number[1]


def _digest(*texts: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(b"\0".join(texts))
