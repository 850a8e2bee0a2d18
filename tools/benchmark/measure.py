"""How times are taken, and what a row of results holds."""

import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import rtkernels as rk

KERNELS = Path(__file__).with_name("kernels.cuh")
ROOT = Path(__file__).parents[2]


@dataclass
class Row:
    group: str
    case: str
    ours: float
    unit: str = "us"
    target: float | None = None
    floor: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.ours, Time):
            self.peers, self.ours = self.peers | {"PDL off": self.ours.without_pdl}, float(self.ours)


class Peers:
    """The other libraries, each None unless it is installed and wanted."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted

    def __getattr__(self, name: str) -> Any:
        try:
            return importlib.import_module(name) if self.wanted else None
        except ImportError:
            return None


def check(right: object, what: str) -> None:
    if not right:
        raise SystemExit(f"{what} is wrong, so nothing more is timed")


@functools.cache
def timing_stream() -> rk.Stream:
    """One for all graphs: in a process that has made some twenty streams, a launch took 0.2 us longer."""
    return rk.Stream()


class Time(float):
    """With PDL on, as users get it by default."""

    without_pdl: float


def device_us(work: Callable[[], object], calls: int = 50, replays: int = 15) -> Time:
    """The median over replays of a graph of `calls` calls. Each still waits for the one before it."""
    graphs = []
    with timing_stream() as stream:
        work()
        for pdl in (True, False):
            earlier = rk.set_pdl(pdl)
            try:
                with rk.capture() as graph:
                    for _ in range(calls):
                        work()
            finally:
                rk.set_pdl(earlier)
            graphs.append(graph)
    taken, taken_without = replay_us_of_each([graph.replay for graph in graphs], stream, replays)
    (result := Time(taken / calls)).without_pdl = taken_without / calls
    return result


def torch_us(torch: Any, work: Callable[[], object], calls: int = 10, replays: int = 9) -> float:
    """`device_us` for work that runs on torch's current stream."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    return replay_us(graph.replay, torch.cuda.current_stream(), replays) / calls


def replay_us(replay: Callable[[], object], stream: Any, replays: int) -> float:
    return replay_us_of_each([replay], stream, replays)[0]


def replay_us_of_each(rivals: Sequence[Callable[[], object]], stream: Any, replays: int) -> list[float]:
    """They take turns, as the GPU lowers its clock under a long load."""
    turns = [(replay, rk.Event(timing=True)) for _ in range(3 + replays) for replay in rivals]
    for replay, event in turns:
        replay()
        event.record(stream)
    times = [1e3 * start.elapsed_ms(end) for (_, start), (_, end) in itertools.pairwise(turns)]
    return [statistics.median(times[-replays * len(rivals) + at :: len(rivals)]) for at in range(len(rivals))]


def host_us(
    work: Callable[[], object], calls: int = 200, rounds: int = 15, between: Callable[[], object] = int
) -> float:
    """The median over rounds of the wall time a call. `between` runs untimed, to drain the GPU's queue."""
    return host_us_of_each({"": work}, calls, rounds, between)[""]


def host_us_of_each(
    works: Mapping[str, Callable[[], object]], calls: int, rounds: int, between: Callable[[], object]
) -> dict[str, float]:
    """`host_us` for rivals. They take turns within each round, so that a drift in the host's speed favours none."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            began = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append(time.perf_counter() - began)
            between()
    return {name: 1e6 * statistics.median(each[1:]) / calls for name, each in times.items()}


def launch_floor_us() -> float:
    return device_us(rk.Kernel(KERNELS, "nothing").prepare(1, 32))
