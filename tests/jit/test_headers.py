"""Everyday CUDA source compiles, with the NVRTC and the headers that the key names."""

import shutil
import subprocess

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.jit import headers, nvrtc
from rtkernels.jit.cubin import Cubin
from rtkernels.jit.program import Program
from tests.support import KERNELS, python

pytestmark = pytest.mark.skipif(not headers.hosted()[0], reason="CCCL is not installed")


@pytest.mark.parametrize(
    ("includes", "body"),
    [
        ("", "*out = FLT_MAX + INT_MAX + M_PI + offsetof(int2, y) + uint(1); constexpr float low = -INFINITY;"),
        ("cstdint", "static_assert(std::int32_t(INT32_MAX) + UINT64_C(1) == 1u << 31);"),
        ("assert.h stdio.h cmath cstdlib string.h", 'assert(out); std::printf("%f", std::exp(*out) + NAN);'),
        ("cinttypes cstdio", 'std::uint_fast32_t n = RAND_MAX; printf("%" PRIu64, uint64_t(SIZE_MAX - n));'),
        ("cmath new", "new (out) float(std::log1pf(*out) + std::rintf(*out) + std::truncf(*out));"),
        (
            "complex memory",
            "std::complex<float> z(*std::addressof(*out), 1); *out = std::abs(std::pow(std::exp(z), 2.f) + sqrt(z));"
            "*out += std::exp(*out) + std::abs(*out);",
        ),
        (
            "cub/cub.cuh",
            "float sum = cub::BlockReduce<float, 64>().Sum(*out); cub::BlockScan<float, 64>().InclusiveSum(sum, *out);",
        ),
        ("stdint.h cuda.h", "static_assert(sizeof(CUtensorMap) == 128);"),
        ("cstdint cuda_pipeline.h cuda_runtime.h", "__pipeline_commit();"),
        ("mma.h", "using namespace nvcuda::wmma; fragment<accumulator, 16, 16, 16, float> f; fill_fragment(f, 0);"),
        (
            "type_traits limits utility algorithm array cuda/std/limits",
            "static_assert(std::is_same_v<std::decay_t<int&>, int>); std::array<float, 2> a{1, 2};"
            "auto [x, y] = a; *out = std::min(std::move(x), std::numeric_limits<float>::max());",
        ),
        (
            "cuda_bf16.h cooperative_groups.h cooperative_groups/reduce.h cub/block/block_reduce.cuh",
            "namespace cg = cooperative_groups; auto warp = cg::tiled_partition<32>(cg::this_thread_block());"
            "*out = cub::BlockReduce<float, 64>().Sum(cg::reduce(warp, *out, cg::plus<float>()));",
        ),
    ],
    ids=lambda value: value.partition(" ")[0][:20],
)
def test_everyday_headers(write, includes, body):
    lines = [f"#include <{name}>" for name in includes.split()]
    source = "\n".join([*lines, '#include "helpers.h"', f"__global__ void k(float* out) {{ {body} }}"])
    # Cooperative groups has a helpers.h of its own.
    binary = Program(write({"k.cuh": source, "helpers.h": "struct Mine {};"}), "k").binary("sm_90a")
    assert list(map(str, binary.parameters)) == ["float32*"]


@pytest.mark.gpu
def test_a_kernel_with_cub_runs(write):
    source = """
    #include <cub/block/block_reduce.cuh>
    #include <cstdint>
    __global__ void k(const int64_t* in, int64_t* out) {
      const int64_t sum = cub::BlockReduce<int64_t, 64>().Sum(in[threadIdx.x]);
      if (threadIdx.x == 0) *out = sum;
    }"""
    out = rk.empty((), "int64")
    rk.Kernel(write({"k.cuh": source}), "k").launch(1, 64, rk.to_device(np.arange(64) << 32), out)
    assert out.numpy() == 2016 << 32


def test_the_c_librarys_constants_are_right(write):
    single, double = np.finfo("f"), np.finfo("d")
    constants = {"M_E": np.e, "M_PI": np.pi, "M_PI_2": np.pi / 2, "M_PI_4": np.pi / 4, "M_1_PI": 1 / np.pi}
    constants |= {"M_2_PI": 2 / np.pi, "M_2_SQRTPI": 2 / np.pi**0.5, "M_SQRT2": 2**0.5, "M_SQRT1_2": 0.5**0.5}
    constants |= {"M_LN2": np.log(2), "M_LN10": np.log(10), "M_LOG2E": np.log2(np.e), "M_LOG10E": np.log10(np.e)}
    constants |= {"INFINITY": np.inf, "-HUGE_VAL": -np.inf, "NAN": np.nan, "offsetof(int4, w)": 12}
    for prefix, info in (("FLT", single), ("DBL", double)):
        named = {"MAX": info.max, "MIN": info.tiny, "TRUE_MIN": info.smallest_subnormal, "EPSILON": info.eps}
        named |= {"MANT_DIG": info.nmant + 1, "DIG": info.precision, "MIN_EXP": info.minexp + 1, "MAX_EXP": info.maxexp}
        constants |= {f"{prefix}_{name}": float(value) for name, value in named.items()}
    source = f"__device__ double values[] = {{{', '.join(constants)}}};"
    (values,) = Cubin(Program(write({"k.cuh": source}), "").compile("sm_80").cubin).variables()
    np.testing.assert_allclose(np.frombuffer(values.initial), list(constants.values()), rtol=3e-16)


def test_a_source_that_brings_its_own_definitions_compiles(write):
    own = "#ifndef __CUDACC_RTC__\n#include <math.h>\n#else\nconstexpr float INFINITY = 1e30f;\n#endif\n"
    assert Program(write({"k.cuh": own + "__global__ void k(float* out) { *out = INFINITY; }"}), "k").compile("sm_80")


@pytest.mark.parametrize("part", ["cccl", "crt", "standard"])
@pytest.mark.parametrize("source", ["#include <crt/mma.h>", "#include <climits>", "__device__ float x = FLT_MAX;"])
def test_hosted_headers_versions_are_in_the_key(write, cache_dir, monkeypatch, part, source):
    path = write({"k.cuh": source})
    key, (folders, versions) = Program(path, "").binary("sm_80").key, headers.hosted()
    monkeypatch.setenv("RTKERNELS_NO_COMPILE", "1")
    assert Program(path, "").binary("sm_80").key == key
    monkeypatch.setattr(headers, "hosted", lambda: (folders, versions | {part: "another"}))
    with pytest.raises(rk.CompileForbiddenError):
        Program(path, "").binary("sm_80")


def test_another_packages_header_in_nvidias_folder_is_hashed(write, monkeypatch):
    header, (folders, versions) = write({"other.h": "// 1"}, "nvidia"), headers.hosted()
    monkeypatch.setattr(headers, "hosted", lambda: ((*folders, header.parent), versions))
    path = write({"k.cuh": "#include <other.h>"})
    keys = set(Program(path, "").keys("sm_80"))
    header.write_text("// 2")
    assert not keys & set(Program(path, "").keys("sm_80"))


def test_a_cccl_among_the_include_folders_stands_behind_the_standard_headers(write):
    own = write({"cuda/std/limits": "namespace cuda::std { constexpr int mine = 1; }"}, "cccl").parents[2]
    path = write({"k.cuh": "#include <limits>\nstatic_assert(std::mine);"})
    assert Program(path, "", include_dirs=[own]).compile("sm_80")


def test_freestanding_headers_need_no_other_package(tmp_path):
    """Their key holds only the runtime's version."""
    for path in filter(lambda path: path.is_file(), headers.runtime()[0].iterdir()):
        (tmp_path / path.name).symlink_to(path)
    names = [path.name for path in tmp_path.iterdir() if headers.FREESTANDING.fullmatch(path.name)]
    source = "".join(f"#include <{name}>\n" for name in sorted(names)).encode()
    assert len(names) > 15 and nvrtc.compile_source(source, {}, [f"-I{tmp_path}", "-arch=sm_90"]).cubin


def test_without_cccl_plain_kernels_compile_and_others_say_what_is_missing(write, monkeypatch):
    monkeypatch.setattr(headers, "hosted", lambda: ((), {}))
    assert Program(KERNELS / "portable.cuh", "add_up").compile("sm_80")
    with pytest.raises(rk.CompileError, match=r"(?s)type_traits.*pip install.*cccl"):
        Program(write({"k.cuh": "#include <type_traits>"}), "").compile("sm_80")


@pytest.mark.parametrize(
    "source",
    [
        "#include <iostream>",
        "#include <torch/extension.h>",
        "#include <stdio.h>\n__global__ void k() {}\nint main() { k<<<1, 1>>>(); }",
        "#include <cuda_runtime.h>\nvoid get(void** p) { cudaMalloc(p, 4); }",
        "__host__ int f() { return 1; }",
    ],
)
def test_host_code_is_named_as_the_cause(write, source):
    with pytest.raises(rk.CompileError, match=r"(?s)host code.*__CUDACC_RTC__"):
        Program(write({"k.cuh": source}), "").compile("sm_80")


@pytest.mark.parametrize("start", ["#include <climits>", "__device__ float x = INFINITY;"])
def test_a_typo_is_reported_alone(write, start):
    with pytest.raises(rk.CompileError, match=r'(?s)"oops" is undefined.*1 error') as caught:
        Program(write({"k.cuh": f"{start}\n__global__ void k() {{ oops(); }}"}), "").compile("sm_80")
    assert "host code" not in str(caught.value)


@pytest.mark.skipif(
    not (shutil.which("g++") and nvrtc.wheel_file("lib/libnvrtc.so.13")), reason="needs g++ and the wheel"
)
@pytest.mark.parametrize("major", [12, 13])
def test_an_nvrtc_that_was_loaded_first_is_not_used(tmp_path, major):
    other = tmp_path / f"libnvrtc.so.{major}"
    source = f'extern "C" int nvrtcVersion(int* major, int*) {{ *major = {major}; return 0; }}'
    source += "".join(f'extern "C" int nvrtc{name}Program() {{ return 5; }}' for name in ("Create", "Compile"))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{other.name}", "-xc++", "-", "-o", other]
    subprocess.run(["g++", *flags], input=source, text=True, check=True)
    code = f"import ctypes; ctypes.CDLL({str(other)!r}, ctypes.RTLD_GLOBAL); from rtkernels.jit import nvrtc\n"
    assert python("-c", code + "print(nvrtc.version())").stdout.strip() == nvrtc.version()
    if major == 12:
        errors = python("-c", code + f"nvrtc.library_path = lambda: {str(other)!r}; nvrtc.version()").stderr
        assert f"{other} is NVRTC 12.0" in errors
