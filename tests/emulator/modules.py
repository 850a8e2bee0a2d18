"""The driver's modules and functions: each CUBIN stands for its source, which g++ builds with shim.h."""

import ctypes
import os
import subprocess
from pathlib import Path

import xxhash

from rtkernels.jit.program import Program
from rtkernels.settings import CUDA_SRC

HEADERS = xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.h")))))


class Modules:
    """Part of driver.Driver. A function is the pair [run, parameters] that its cuLaunchKernelEx takes."""

    def __init__(self, folder):
        self.folder = folder
        self.programs = {}  # by CUBIN

    def install(self, monkeypatch):
        build = Program.binary

        def binary(program, arch):
            built = build(program, arch)
            self.programs[built.cubin] = program
            return built

        monkeypatch.setattr(Program, "binary", binary)

    def cuModuleLoadData(self, cubin):
        return self.programs[cubin]

    def cuModuleGetFunction(self, program, symbol):
        library = self.folder / f"{program.key('sm_90a')}-{HEADERS}.so"
        if not library.exists():
            self._build(program, library)
        run = ctypes.CDLL(str(library)).run
        run.restype = ctypes.c_char_p
        return [run, program.binary("sm_90a").parameters]

    @staticmethod
    def _build(program, library):
        unfinished = library.with_suffix(f".{os.getpid()}.tmp")  # another worker may be building it too
        source = (
            f'#include "{Path(__file__).with_name("shim.h")}"\n#include "{program.path}"\n'
            f'extern "C" auto run(const unsigned* g, void** a) {{ return emulator::launch({program.entry}, g, a); }}'
        )
        flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC", "-w"]
        flags += [f"-idirafter{CUDA_SRC / 'include'}", *(o for o in program.options if o.startswith("-D"))]
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", unfinished], input=source.encode(), check=True)
        unfinished.replace(library)
