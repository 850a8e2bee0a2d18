"""The driver's modules and functions: each CUBIN stands for its source, which g++ builds with shim.h."""

import ctypes
import os
import subprocess
import threading
from pathlib import Path

import xxhash

from rtkernels.jit.cubin import Cubin
from rtkernels.jit.program import Program
from rtkernels.jit.reflection import demangle
from rtkernels.settings import CUDA_SRC

HEADERS = xxhash.xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.h")))))


class Module:
    """Its variables lie in `memory`, unless it was pointed at another module's."""

    def __init__(self, cubin, redirected):
        self.variables = Cubin(cubin).variables()
        self.memory = {v.symbol: ctypes.create_string_buffer(v.initial, v.size) for v in self.variables}
        self.addresses = {symbol: ctypes.addressof(block) for symbol, block in self.memory.items()} | redirected
        self.functions = Cubin(cubin).functions()


class Modules:
    """Part of driver.Driver. A function is the list [run, parameters, symbol] that its cuLaunchKernelEx takes."""

    def __init__(self, folder):
        self.folder = folder
        self.programs = {}  # by symbol and thread: the one last asked for, which is the one being loaded
        self.redirected = {}  # by CUBIN: the addresses that were written into it

    def install(self, monkeypatch):
        build, redirect = Program.binary, Cubin.redirected

        def binary(program, arch):
            built = build(program, arch)
            self.programs[built.symbol, threading.get_ident()] = program, built
            return built

        def redirected(cubin, addresses):
            image = redirect(cubin, addresses)
            self.redirected[image] = addresses
            return image

        monkeypatch.setattr(Program, "binary", binary)
        monkeypatch.setattr(Cubin, "redirected", redirected)

    def cuModuleLoadData(self, cubin):
        return Module(cubin, self.redirected.get(cubin, {}))

    def cuModuleGetGlobal(self, module, symbol):
        block = module.memory[symbol.decode()]
        return ctypes.addressof(block), len(block)

    def cuModuleGetFunction(self, module, symbol):
        assert symbol.decode() in module.functions
        program, binary = self.programs[symbol.decode(), threading.get_ident()]
        library = self.folder / f"{binary.key}-{HEADERS}.so"
        if not library.exists():
            self._build(program, library)
        run = ctypes.CDLL(str(library)).run
        run.restype = ctypes.c_char_p
        return [self._with_variables(run, module, library) if module.variables else run, binary.parameters, symbol]

    @staticmethod
    def _with_variables(run, module, library):
        """Each kernel is a library of its own, so the module's values are copied in and out around a launch."""
        listing = subprocess.run(["nm", "--defined-only", library], capture_output=True, text=True, check=True).stdout
        symbols = {demangle(name): (int(at, 16), kind) for at, kind, name in map(str.split, listing.splitlines())}
        base = ctypes.cast(run, ctypes.c_void_p).value - symbols["run"][0]
        writable = [v for v in module.variables if v.name in symbols and symbols[v.name][1] not in "rR"]
        copies = [(base + symbols[v.name][0], module.addresses[v.symbol], v.size) for v in writable]

        def launch(*args):
            for own, modules, size in copies:
                ctypes.memmove(own, modules, size)
            problem = run(*args)
            for own, modules, size in copies:
                ctypes.memmove(modules, own, size)
            return problem

        return launch

    @staticmethod
    def _build(program, library):
        unfinished = library.with_suffix(f".{os.getpid()}.{threading.get_ident()}.tmp")  # others may be building it too
        source = (
            f'#include "{Path(__file__).with_name("shim.h")}"\n#include "{program.path}"\n'
            f'extern "C" auto run(const unsigned* g, void** a) {{ return emulator::launch({program.entry}, g, a); }}'
        )
        flags = ["-std=c++20", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC", "-w"]
        flags += ["-D__constant__=", *(option for option in program.options if option.startswith("-D"))]
        flags += [*(f"-I{folder}" for folder in program.include_dirs), f"-idirafter{CUDA_SRC / 'include'}"]
        subprocess.run(["g++", *flags, "-xc++", "-", "-o", unfinished], input=source.encode(), check=True)
        unfinished.replace(library)
