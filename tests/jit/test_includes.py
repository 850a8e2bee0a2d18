"""However a file is named, NVRTC compiles what a C++ compiler would, and reads nothing that the key doesn't cover."""

import random
import re
import shutil
import struct
import subprocess

import pytest

import rtkernels as rk
from rtkernels.jit.cubin import Cubin
from rtkernels.jit.program import Program
from rtkernels.jit.scanner import find_includes

QUOTE = "#define QUOTE_(x) #x\n#define QUOTE(x) QUOTE_(x)\n#define HAS(x) __has_include(x)\n"


def listing(body):
    """A source whose array `seen` collects the numbers in the files that `body` includes."""
    return f"{QUOTE}__device__ int seen[] = {{1,\n{body}\n}};\n"


def seen(binary):
    (variable,) = Cubin(binary.cubin).variables()
    return [number for (number,) in struct.iter_unpack("i", variable.initial)][1:]


@pytest.mark.parametrize(
    ("body", "keywords"),
    [
        ('#include "ABS"', {}),
        ("#include CONFIG", {"options": ['-DCONFIG="ABS"']}),
        ("#include CONFIG", {"options": ["--define-macro", "CONFIG=<ABS>"]}),
        ("#include CONFIG // why", {"defines": {"CONFIG": '"../lib/c.h"'}}),
        ("#include QUOTE(DIR/c.h)", {"options": ["-DDIR=../lib"]}),
        ("#define JOIN(a, b) a##b\n#define AB <c.h>\n#include JOIN(A, B)", {"include_dirs": ["LIB"]}),
        ('#if __CUDA_ARCH__ == 800\n#define H "ABS"\n#endif\n#include H', {}),
        ('#if HAS("ABS")\n#include QUOTE(../lib/c.h)\n#endif', {}),
        ('#include "../../../../../../../../../../../../../..ABS"', {}),
        ("#include <../../../../../../../../../../../../../..ABS>", {}),
        ("#include <cub/../../../../../../../../../../../../../../..ABS>", {}),
        ('#include "ABS"', {"options": ["--pch"]}),
        ('%:include "ABS"', {}),
        ('??=include "ABS"', {"options": ["-std=c++14"]}),
        ('#inc\\\nlude \\\n"../li\\\nb/c.h"', {}),
        ('\f#\vinclude/*\n*/"ABS"', {}),
        ('/*\n*/ #include "ABS"', {}),
        ('#include_next "ABS"', {}),
        ('#if 0\nR"x(/*)x" don\'t /*\n#endif\n#include "ABS"\n/**/', {}),
    ],
)
def test_a_header_is_in_the_key_however_it_is_named(write, cache_dir, body, keywords):
    header = write({"c.h": "7,"}, "lib")

    def filled(text):
        return text.replace("ABS", str(header)).replace("LIB", str(header.parent))

    def program():
        return Program(write({"k.cuh": listing(filled(body))}), "", **eval(filled(repr(keywords))))

    assert seen(program().binary("sm_80")) == [7]
    header.write_text("8,")
    edited = program()
    key = edited.key("sm_80")
    header.write_text("#error NVRTC read this from the disk")
    assert seen(edited.binary("sm_80")) == [8] and (cache_dir / f"{key}.rtk").exists()


@pytest.mark.parametrize("test", ['__has_include("ABS")', "HAS(<ABS>)", "__has_include(QUOTE(../lib/c.h))"])
def test_whether_a_file_exists_is_in_the_key(write, cache_dir, test):
    header = write({"other.h": ""}, "lib").with_name("c.h")
    path = write({"k.cuh": listing(f"#if {test}\n7,\n#else\n8,\n#endif".replace("ABS", str(header)))})
    before = Program(path, "")
    before.key("sm_80")
    header.touch()
    assert seen(before.binary("sm_80")) == [8] and seen(Program(path, "").binary("sm_80")) == [7]


@pytest.mark.parametrize("skipped", ["1'0 /*", "'1'R\"x(", '\\u8R"x('])
def test_no_file_is_read_where_nvrtc_and_the_scanner_disagree(write, skipped):
    header = write({"c.h": "#error NVRTC read this from the disk"})
    with pytest.raises(rk.CompileError) as caught:
        Program(write({"k.cuh": f'#if 0\n{skipped}\n#endif\n#include "{header}"\n'}), "").compile("sm_80")
    assert "from the disk" not in caught.value.log


def test_an_include_in_a_raw_string_stays_text(write):
    text = '\n#include "k.cuh"\n'
    binary = Program(write({"k.cuh": f'__device__ char text[] = R"x({text})x";'}), "").compile("sm_80")
    assert Cubin(binary.cubin).variables()[0].initial == text.encode() + b"\0"


def test_a_name_that_only_another_file_can_reach_is_told_apart(write, cache_dir):
    files = {"v.h": "2,", "a/x.h": '#if __has_include("v.h")\n7,\n#endif'}
    path = write({"k.cuh": listing('#include "v.h"\n#include "a/x.h"'), **files})
    assert seen(Program(path, "").binary("sm_80")) == [2]
    assert seen(Program(path, "", include_dirs=[path.parent]).binary("sm_80")) == [2, 7]


def test_include_next_goes_on_to_the_next_folder(write):
    folders = [write({"v.h": text}, name).parent for name, text in [("a", "2,\n#include_next <v.h>"), ("b", "3,")]]
    program = Program(write({"k.cuh": listing("#include <v.h>")}), "", include_dirs=folders)
    assert seen(program.compile("sm_80")) == [2, 3]


def test_includes_nest_deeper_than_python_recurses(write):
    files = {f"{i}.h": f'#include "{i + 1}.h"' for i in range(1500)} | {
        "1500.h": "#include QUOTE(end.h)",
        "end.h": "7,",
    }
    assert seen(Program(write({"k.cuh": listing('#include "0.h"'), **files}), "").compile("sm_80")) == [7]


@pytest.mark.parametrize("body", ['#include "a b.h"', "#include <a b.h>", '#define H "a b.h"\n#include H'])
def test_a_missing_file_is_named_as_the_source_names_it(write, body):
    with pytest.raises(rk.CompileError, match=r'k\.cuh\(\d\): .* source file "a b\.h"') as caught:
        Program(write({"k.cuh": body}), "").compile("sm_80")
    assert "rtkernels_" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        [" --pre-include=/c.h"],
        ["-Xptxas=--options-file=/c"],
        ["-Xptxas", "-O2 -optf /c"],
        ["-Xcudafe=--preinclude=/c.h"],
        ["--use-pch=/c"],
        ["--use-bundled-headers=/c"],
        ['-DA=__has_include("/c.h")'],
    ],
)
def test_options_that_read_files_are_refused(write, options):
    with pytest.raises(ValueError, match="escape the cache key"):
        Program(write({"k.cuh": ""}), "k", options=options)


@pytest.mark.parametrize(
    "options", [["-Xptxas=--apply-controls=FILE"], ["--ptxas-options=-O2,--apply-controls,FILE"], ["-Xptxas", "FILE"]]
)
def test_a_file_that_an_option_names_to_a_tool_is_in_the_key(write, options):
    def key(content):
        tuned = str(write({"tuned.bin": content}))
        named = [option.replace("FILE", tuned) for option in options]
        return Program(write({"k.cuh": ""}), "", options=named).key("sm_80")

    assert key("1") != key("2") and key("1") == key("1")


def random_graph(rng, root):
    """Files by path, the first being the main one, with the include folders and options that go with them."""
    folders = [root / name for name in ("src", "src/sub", "one", "one/sub", "two é")]
    paths = [folders[0] / "k.cuh", *rng.sample([folder / f"{name}.h" for folder in folders for name in "pqr"], 7)]
    include_dirs, options = rng.sample(folders, 2), [f"-DFLAG={rng.randrange(2)}"]

    def include(index):
        target = rng.choice(paths[index + 1 :])
        near = f"../{'../' * ('sub' in paths[index].parts)}{target.relative_to(root)}"
        name = rng.choice([str(target), near, near, target.name, f"sub/{target.name}", f"./{target.name}"])
        operand = rng.choice([f'"{name}"', f'"{name}"', f"<{name}>" if "é" not in name else f'"{name}"'])
        macro, before = f"M{rng.randrange(10**9)}", ""
        match rng.randrange(6):
            case 0:
                before, operand = f"#define {macro} {operand}\n", macro
            case 1:
                options.append(f"-D{macro}={operand}")
                operand = macro
            case 2 if re.fullmatch(r"[./a-z]+", name):
                operand = f"QUOTE({name})"
        directive = rng.choice(["#include ", " # include /* \n */ ", "%:include ", "#in\\\nclude ", "/**/#include\t"])
        guard = rng.choice(["", " && FLAG", " && !FLAG", f" && !defined(SEEN{rng.randrange(8)})"])
        return f"{before}#if __has_include({operand}){guard}\n{directive}{operand} // c\n#else\n99,\n#endif"

    def noise():
        hidden = f'#include "{rng.choice(paths)}"'
        forms = [f"// {hidden}", f"/*\n{hidden}\n*/", f"// \\\n{hidden}", "1'1,", '#if 0\nit\'s "/*"\n#endif']
        return rng.choice([*forms, f'#if 0\nR"x(\n{hidden}\n)x"\n#endif', '#define S "/*"', "#define C '\"'"])

    files = {}
    for index, path in enumerate(paths):
        parts = [noise(), *(include(index) for _ in range(rng.randrange(not index, 4) * (index + 1 < len(paths))))]
        body = "\n".join([f"{100 + index},", *rng.sample(parts, len(parts))])
        once = rng.choice(
            [f"#pragma once\n#define SEEN{index}\n%s", f"#ifndef SEEN{index}\n#define SEEN{index}\n%s\n#endif"]
        )
        files[path] = (once % body if index else listing(body)).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
    return files, include_dirs, options


def check_against_cpp(seed, root):
    files, include_dirs, options = random_graph(random.Random(seed), root)
    for path, text in files.items():
        path.write_text(text)
    main, *_ = paths = list(files)
    command = ["g++", "-E", "-P", "-w", "-nostdinc", "-xc++", "-std=c++20", *(f"-I{folder}" for folder in include_dirs)]
    output = subprocess.run([*command, *options, main], capture_output=True, text=True, check=True).stdout
    expected = [int(number) for number in re.findall(r"\d+", output.replace("'", ""))][1:]

    def program():
        return Program(main, "", include_dirs=include_dirs, options=options)

    first = program()
    key = first.key("sm_80")
    edited = paths[random.Random(seed).choice([number for number in expected if number >= 100]) - 100]
    edited.write_text(files[edited] + "\n// edited")
    assert program().key("sm_80") != key
    for path in paths:
        path.write_text("#error NVRTC read this from the disk")
    assert seen(first.compile("sm_80")) == expected


@pytest.mark.skipif(not shutil.which("g++"), reason="g++ is the other preprocessor")
@pytest.mark.parametrize("seed", range(12))
def test_random_include_graphs_expand_as_in_another_preprocessor(seed, tmp_path):
    check_against_cpp(seed, tmp_path)


@pytest.mark.parametrize(
    "unit",
    [b"/*", b"#/*", b"# /**/", b'R"(', b"1.", b"1'", b'"\\', b"\\\n", b"#include <", b"defined/*", b"#include a/*\n"],
)
def test_the_scanner_takes_linear_time(unit):
    """A quadratic search would take many minutes over a million of these."""
    assert len(find_includes(unit * (1_000_000 // len(unit)))) <= 1
