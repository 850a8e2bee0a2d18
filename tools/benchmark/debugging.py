"""What the checks cost."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import rtkernels as rk
from rtkernels import debug
from tools.benchmark.host import resident_bytes
from tools.benchmark.measure import KERNELS, Peers, Row, check, host_us
from tools.benchmark.trees import draft


def rows(peers: Peers) -> Iterator[Row]:
    yield from _our_launches()
    if peers.torch:
        yield from _torchs_operators(peers.torch)


def _torchs_operators(torch: Any) -> Iterator[Row]:
    x, lengths = torch.ones(64, 64, device="cuda"), itertools.count()
    works: dict[str, Callable[[], object]] = {
        "x + x": lambda: x + x,
        "x.mul_(1)": lambda: x.mul_(1),
        "x @ x": lambda: x @ x,
        "a new shape": lambda: torch.ones(next(lengths) + 1, device="cuda"),
    }
    for case, work in works.items():
        off, added = host_us(work, between=torch.cuda.synchronize), {}
        for names in ("races", "races nans canaries"):
            with debug.checks(*names.split(), quiet=True) as report:
                added[names] = host_us(work, between=torch.cuda.synchronize) - off
            check(report.checked["torch operator"] > 3000 and not report.findings, "the checks' verdict on torch")
        beside = {"races alone": added["races"], "afterwards": host_us(work, between=torch.cuda.synchronize) - off}
        yield Row("the default checks", f"added to {case}", added["races nans canaries"], "us", 100, peers=beside)


def _our_launches() -> Iterator[Row]:
    kernel, streams = rk.Kernel(KERNELS, "six_pointers"), (rk.Stream(), rk.Stream())
    launch = partial(kernel.prepare(1, 32, *(rk.empty(1) for _ in range(6))), streams[0])
    log_probs, token_ids = map(rk.to_device, draft(8, 16))
    build = partial(rk.build_tree, log_probs, token_ids, 16, out=rk.Tree.empty(None, 16), stream=streams[0])
    cases: dict[str, Callable[[], object]] = {"a launch of 6 arrays": launch, "build_tree, 11 arrays": build}
    for case, work in cases.items():
        off = host_us(work, between=streams[0].synchronize)
        with debug.checks("races", quiet=True):
            yield Row("race check", f"added to {case}", host_us(work, between=streams[0].synchronize) - off, "us", 50)

    with debug.checks("races", quiet=True) as report:
        sizes = []
        for count in (10_000, 1_000_000):
            for _ in range(count):
                launch()
            sizes.append(resident_bytes())
    check(not report.findings, "the race check's verdict on one stream")
    yield Row("race check", "memory growth, 1,000,000 launches", (sizes[1] - sizes[0]) / 2**20, "MiB", 1)

    # Two streams that meet every ten nodes, on views of their own, and one race at the very end.
    shared, views = rk.empty(1), list(rk.empty((5000, 4)))
    launches = [
        kernel.prepare(1, 32, shared, shared, views[index - 20], view, view, view) for index, view in enumerate(views)
    ]
    began = time.perf_counter()
    with debug.checks("races", quiet=True) as report, rk.capture(streams[0]):
        for index, node in enumerate(launches):
            if index % 10 == 0:
                streams[1].wait(streams[0])
                streams[0].wait(streams[1])
            node(streams[index % 2])
        shared.fill(0, streams[0])
        streams[0].wait(streams[1])
    seconds = time.perf_counter() - began
    check({finding.sites[1].name for finding in report.findings} == {"fill"}, "the race check's verdict on the graph")
    yield Row("race check", "capturing a 5,000-node graph", seconds, "s", 2)
