"""What the host pays: for a launch, for a checked call, in memory, and to start."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rtkernels as rk
from rtkernels.runtime.driver import call, cu
from tools.benchmark import new_shapes
from tools.benchmark.measure import KERNELS, ROOT, Peers, Row, check, host_us_of_each
from tools.benchmark.trees import draft

_START_CUDA = "from cuda.bindings import driver as d; d.cuInit(0); assert not d.cuDevicePrimaryCtxRetain(0)[0]"
_FIRST_TREE = "import rtkernels; assert rtkernels.build_tree([[-1.0]], [[5]], 64, device='cuda').tokens[1] == 5"
_RIVALS = {
    "prepared launch": "CuPy",
    "Kernel.launch, checked": "Triton",
    "build_tree, torch in, out=": "Triton",
    "accept_tree, torch in, out=": "Triton",
    "build_tree, 11 torch tensors": "Triton, 11 pointers",
}
_THROUGH_TORCH = {
    "rtkernels.torch.store_kv": "Triton",
    "rtkernels.torch.sample_tokens": "Triton",
    "rtkernels.torch.build_tree": "Triton, 11 pointers",
}


def rows(peers: Peers) -> Iterator[Row]:
    yield from _calls(peers)
    yield from new_shapes.rows()
    yield from _memory()
    yield from _start_up()


def _calls(peers: Peers) -> Iterator[Row]:
    arrays = [rk.empty(1) for _ in range(6)]
    kernel = rk.Kernel(KERNELS, "six_pointers")
    prepared = kernel.prepare(1, 32, *arrays)
    launch = prepared._launch
    bare = (launch._configure(0, False), launch.function.handle, launch._table_address, 0)
    works: dict[str, Callable[[], object]] = {
        "bare": partial(cu.cuLaunchKernelEx, *bare),
        "prepared launch": prepared,
        "Kernel.launch, checked": partial(kernel.launch, 1, 32, *arrays),
    }
    if cupy := peers.cupy:
        raw = cupy.RawKernel(KERNELS.read_text(), "six_pointers")
        works["CuPy"] = partial(raw, (1,), (32,), tuple(map(cupy.from_dlpack, arrays)))
    if (torch := peers.torch) and peers.triton:
        from tools.benchmark.triton_peers import eleven_pointers, six_pointers

        tensors = list(map(torch.from_dlpack, arrays))
        eleven = tensors + tensors[1:]
        works["Triton"] = lambda: six_pointers[(1,)](*tensors)
        works["Triton, 11 pointers"] = lambda: eleven_pointers[(1,)](*eleven)
    if torch:
        works |= _on_tensors(torch)

    times = host_us_of_each(works, 200, 101, partial(call, cu.cuCtxSynchronize))
    for case, rival in _RIVALS.items():
        if case in times:
            beside = {rival: times[rival]} if rival in times else {}
            yield Row("host", case, times[case], "us", times.get(rival), times["bare"], beside)
    for case, rival in _THROUGH_TORCH.items():
        if case in times:
            yield Row(
                "host", case, times[case], floor=times["bare"], peers={rival: times[rival]} if rival in times else {}
            )


def _on_tensors(torch: Any) -> dict[str, Callable[[], object]]:
    import rtkernels.torch as rkt

    keys, values = torch.zeros(2, 4, 64, 8, 128, dtype=torch.bfloat16, device="cuda")
    rows, logits = keys[:1, :17].clone(), torch.randn(17, 1000, device="cuda")
    log_probs, token_ids = (torch.from_numpy(array).cuda() for array in draft([8], 16))
    tree = rk.build_tree(log_probs, token_ids, 16)
    in_torch = rk.Tree(*(torch.from_dlpack(getattr(tree, name)) for name in tree.__slots__[:-1]))
    targets = torch.zeros(1, 17, dtype=torch.int64, device="cuda")
    accepted = rk.accept_tree(tree, targets)
    return {
        "build_tree, torch in, out=": lambda: rk.build_tree(log_probs, token_ids, 16, out=tree),
        "accept_tree, torch in, out=": lambda: rk.accept_tree(tree, targets, out=accepted),
        "build_tree, 11 torch tensors": lambda: rk.build_tree(log_probs, token_ids, 16, out=in_torch),
        "rtkernels.torch.store_kv": lambda: rkt.store_kv(rows, rows, targets, keys, values),
        "rtkernels.torch.sample_tokens": lambda: rkt.sample_tokens(logits),
        "rtkernels.torch.build_tree": lambda: rkt.build_tree(log_probs, token_ids, 16),
    }


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def _memory() -> Iterator[Row]:
    def in_use() -> tuple[int, int]:
        call(cu.cuCtxSynchronize)
        free, total = call(cu.cuMemGetInfo)
        return resident_bytes(), total - free

    on_host = draft(8, 16)
    on_device = rk.to_device(on_host[0]), rk.to_device(on_host[1])
    out = rk.build_tree(*on_device, 16)
    marks = []
    for rounds in (2_000, 33_334):
        for _ in range(rounds):
            rk.build_tree(*on_device, 16, out=out)
            fresh = rk.build_tree(*on_device, 16)
            tree = rk.build_tree(*on_host, 16)
        check(np.array_equal(fresh.tokens.numpy(), tree.tokens), "the last tree")
        marks.append(in_use())
    for place, before, after in zip(("host", "device"), *marks, strict=True):
        yield Row("host", f"{place} memory growth, 100,000 calls", (after - before) / 2**20, "MiB", 1)


def _start_up() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "RTKERNELS_CACHE_DIR": folder, "RTKERNELS_PREBUILT_DIRS": ""}
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}  # as pip leaves an installation

        def seconds(*command: str) -> float:
            began = time.perf_counter()
            subprocess.run(command, cwd=ROOT, env=env, check=True, capture_output=True)
            return time.perf_counter() - began

        seconds(sys.executable, "-c", _FIRST_TREE)  # fills both caches
        floor, ours = (
            statistics.median(seconds(sys.executable, "-c", code) for _ in range(5))
            for code in (_START_CUDA, _FIRST_TREE)
        )
    yield Row("host", "new process to first tree", ours, "s", floor + 0.4, floor)
