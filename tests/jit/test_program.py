import pytest

import rtkernels as rk
from rtkernels.jit import headers, nvrtc
from rtkernels.jit.program import Program

KERNEL = "__global__ void k(int* out) { static_assert(VALUE == 3); *out = VALUE; }\n"
THREE = "#pragma once\n#define VALUE 3\n"
NESTED = {
    "k.cuh": '#include "a/a.cuh"\n' + KERNEL,
    "a/a.cuh": '#include "../b.cuh"\n',
    "b.cuh": '#include "a/c.cuh"\n',
    "a/c.cuh": THREE,
}


def test_the_key_follows_all_that_decides_the_binary(write, monkeypatch):
    path = write(NESTED)
    keys = [Program(path, "k").key("sm_80"), Program(path, "k").key("sm_90a"), Program(path, "j").key("sm_80")]
    keys += [Program(path, "k", defines).key("sm_80") for defines in ({"A": 1}, {"A": 2})]
    keys.append(Program(path, "k", options=["--use_fast_math"]).key("sm_80"))
    write({"a/c.cuh": THREE + "// changed"})
    keys.append(Program(path, "k").key("sm_80"))
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0.89 CL-1")
    keys.append(Program(path, "k").key("sm_80"))
    monkeypatch.setattr(headers, "runtime", lambda: (None, "13.0.1"))
    keys.append(Program(path, "k").key("sm_80"))
    assert len(set(keys)) == len(keys)


def test_the_key_ignores_places_and_unrelated_files(write):
    def key(folder, extra):
        included = write({"three.cuh": THREE}, f"{folder}/include").parent
        path = write({"k.cuh": '// #include "other.cuh"\n#include <three.cuh>\n' + KERNEL, "other.cuh": extra}, folder)
        return Program(path, "f<int, 4>" if extra else "f<int,4>", include_dirs=[included]).key("sm_80")

    assert key("here", "") == key("moved/elsewhere", "changed")


@pytest.mark.parametrize(
    "files",
    [
        NESTED,
        {
            "k.cuh": ('\ufeff#include "v.cuh"\n#define A \\\n 1\n' + KERNEL).replace("\n", "\r\n"),
            "v.cuh": "\ufeff" + THREE,
        },
        {"noyau é 1.cuh": '#include "dé jà/à v.cuh"\n' + KERNEL, "dé jà/à v.cuh": b"// caf\xe9\n#define VALUE 3"},
        {"k.cuh": '#pragma once\n#include "v.cuh"\n' + KERNEL, "v.cuh": THREE + '#include "k.cuh"\n'},
        {
            "k.cuh": '#ifndef K\n#define K\n#include "v.cuh"\n' + KERNEL + "#endif",
            "v.cuh": '#include "./k.cuh"\n' + THREE,
        },
        {
            "k.cuh": '/*\n#include "no.cuh"\n*/ // #include "no.cuh"\n#if 0\n#include "no.cuh"\nit\'s\n#endif\n'
            + THREE
            + KERNEL
        },
        {
            "k.cuh": '#define S "/*"\n#define Q \'"\'\n /* c */ # include /* c */ "v.cuh" // */\n' + KERNEL,
            "v.cuh": THREE,
        },
        {
            "k.cuh": '#include "a/x.cuh"\n#include "b/x.cuh"\n#define VALUE (A + B)\n' + KERNEL,
            **{
                "a/x.cuh": '#include "v.cuh"',
                "a/v.cuh": "#define A 1",
                "b/x.cuh": '#include "v.cuh"',
                "b/v.cuh": "#define B 2",
            },
        },
        {"k.cuh": '#include "v.cuh"\n#include "a/../v.cuh"\n' + KERNEL, "a/x": "", "v.cuh": THREE + "struct Once {};"},
        {"k.cuh": '#define FILE "a/v.cuh"\n#include FILE\n' + KERNEL, "a/v.cuh": THREE},
        {
            "k.cuh": '#include "a/x.cuh"\n' + KERNEL,
            "a/x.cuh": '#if __has_include("v.cuh")\n' + THREE + "#endif",
            "a/v.cuh": "",
        },
        {"k.cuh": "#include <cstdint>\n#include <cuda_bf16.h>\n#define VALUE (1 + sizeof(__nv_bfloat16))\n" + KERNEL},
    ],
)
def test_sources_compile_as_a_cpp_compiler_would_have_it(write, files):
    assert Program(write(files, "mes sources é"), "k").compile("sm_80").cubin.startswith(b"\x7fELF")


def test_the_bytes_hashed_are_the_bytes_compiled(write):
    program = Program(write(NESTED), "k")
    key = program.key("sm_80")
    write({"a/c.cuh": "#error changed since"})
    assert program.compile("sm_80").key == key


def test_the_working_directory_is_not_searched(write, monkeypatch):
    monkeypatch.chdir(write({"v.cuh": THREE}, "cwd").parent)
    with pytest.raises(rk.CompileError, match=r"v\.cuh"):
        Program(write({"k.cuh": '#include "v.cuh"\n' + KERNEL}), "k").compile("sm_80")


def test_an_error_shows_the_real_file_and_line(write):
    path = write({**NESTED, "a/c.cuh": THREE + "\n__device__ int f() { return oops; }"})
    with pytest.raises(rk.CompileError) as caught:
        rk.Kernel(path, "k").compile("sm_80")
    assert f'{path.parent}/a/c.cuh(4): error: identifier "oops" is undefined' in str(caught.value)
    assert "return oops;" in caught.value.log


def test_wrong_requests_are_named(write):
    path = write(NESTED)
    for wrong, error, message in [
        (lambda: rk.Kernel(path, "missing").compile("sm_80"), rk.CompileError, "has no kernel 'missing'"),
        (lambda: rk.Kernel(path, "k").compile("sm_999"), ValueError, "no architecture 'sm_999'"),
        (lambda: rk.Kernel(path, "k", options=["--bogus"]).compile("sm_80"), rk.CompileError, "--bogus"),
        (lambda: rk.Kernel(path, "k", options=["-I/usr"]), ValueError, "include_dirs"),
        (lambda: rk.Kernel(path, "k", include_dirs="src"), TypeError, "lists"),
        (lambda: rk.Kernel(path, "k", defines={"A B": 1}), ValueError, "'A B'"),
        (lambda: rk.Kernel(path.with_name("absent.cuh"), "k"), FileNotFoundError, "absent.cuh"),
        (lambda: rk.Kernel(write({"w.cuh": KERNEL.encode("utf-16")}), "k"), ValueError, "UTF-16"),
    ]:
        with pytest.raises(error, match=message):
            wrong()


def test_the_cubin_has_line_information(write):
    cubin = Program(write(NESTED), "k").compile("sm_90a").cubin
    assert b".debug_line" in cubin and b"k.cuh" in cubin


def test_reflection(write):
    source = """
    #include <cuda_bf16.h>
    #include <rtkernels/pdl.cuh>
    using Alias = const unsigned short*;
    __device__ __noinline__ void helper() { rtkernels::pdl_wait(); }
    template <class T> __global__ void typed(const T* __restrict__, T*, Alias, float4*, void*, long, double, int2) {}
    extern "C" __global__ void waits() { helper(); }
    namespace inner {
    __global__ void triggers(int* out, int at) { volatile int local[99]; *out = local[at]; rtkernels::pdl_trigger(); }
    }
    """
    typed, waits, triggers, whole = (
        Program(write({"k.cuh": source}), entry).compile("sm_90a")
        for entry in ("typed<__nv_bfloat16>", "waits", "inner::triggers", "")
    )
    assert ", ".join(map(str, typed.parameters)) == (
        "const bfloat16*, bfloat16*, const uint16*, struct[16 bytes]*, void*, int64, float64, struct[8 bytes]"
    )
    assert (typed.pdl_wait, waits.pdl_wait, triggers.pdl_wait) == (False, True, False)
    assert typed.resources.stack_bytes == 0 and triggers.resources.stack_bytes >= 396
    assert set(whole.kernels) == {"waits", "inner::triggers"}
