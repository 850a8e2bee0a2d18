"""Races inside CUDA graphs, and around their replays."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from examples.bugs.in_torch.kernels import store_keys

STEPS = 16


@functools.cache
def _capture_stream() -> Any:
    """torch hands out 32 streams of each priority in turn, so one of the usual priority could be a step's own."""
    return torch.cuda.Stream(priority=-1)


def captured(work: Callable[[], Any], pool: Any = None) -> tuple[Any, Any]:
    """The graph and its result, after torch's usual warm-up on a side stream."""
    main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        work()
    main.wait_stream(side)
    with torch.cuda.graph(graph, pool, _capture_stream()):
        result = work()
    return graph, result


def corrupt_slots(fixed: bool, batch: int, in_graph: bool) -> int:
    """The indexer's store runs on a side stream, forked before the projection that feeds it. Eagerly, the host is slow
    enough to hide that. In a graph both start at once, and the store takes the keys of the step before."""
    hidden, weight = torch.zeros(batch, 1024, device="cuda"), torch.randn(1024, 128, device="cuda")
    keys, slots = torch.zeros(batch, 128, device="cuda"), torch.arange(batch, device="cuda")
    cache, expected = torch.zeros(2, STEPS * batch, 128, device="cuda")
    side, overlap = torch.cuda.Stream(), batch > 1  # a single request isn't worth a second stream

    def step() -> None:
        main = torch.cuda.current_stream()
        if not fixed:
            side.wait_stream(main)
        torch.mm(hidden, weight, out=keys)
        if fixed:
            side.wait_stream(main)
        with torch.cuda.stream(side if overlap else main):
            store_keys[(batch,)](keys, slots, cache)
        main.wait_stream(side)

    run = captured(step)[0].replay if in_graph else step
    for _ in range(STEPS):
        hidden.normal_()
        torch.cuda.synchronize()
        run()
        expected[slots] = keys
        slots += batch
    return int((cache != expected).any(-1).sum())


def index_key_race(fixed: bool) -> None:
    """An index-key cache is corrupted, but only under replay, and only at a batch above 1."""
    for batch, in_graph in [(1, True), (4, False), (4, True)]:
        count = corrupt_slots(fixed, batch, in_graph)
        print(f"batch {batch}, {'replayed' if in_graph else 'eager'}: {count} of {batch * STEPS} slots are corrupt")


def branch_only_in_the_graph(fixed: bool) -> None:
    """A step takes a second stream only while it is captured, and joins it too late."""
    x, side = torch.ones(64, 128, device="cuda"), torch.cuda.Stream()

    def step() -> Any:
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side if torch.cuda.is_current_stream_capturing() else main):
            shared = x.tanh()
        routed = x.relu()
        if fixed:
            main.wait_stream(side)
        total = routed + shared
        main.wait_stream(side)
        return total

    captured(step)[0].replay()


def input_copied_beside_a_replay(fixed: bool) -> None:
    """A copy stream fills the graph's input, and the replay doesn't wait for it."""
    x, main, copier = torch.zeros(8, device="cuda"), torch.cuda.current_stream(), torch.cuda.Stream()
    graph, _ = captured(lambda: x * 2)
    copier.wait_stream(main)
    with torch.cuda.stream(copier):
        x.copy_(torch.ones(8).pin_memory(), non_blocking=True)
    if fixed:
        main.wait_stream(copier)
    graph.replay()
    torch.cuda.synchronize()


def graphs_that_share_a_pool(fixed: bool) -> None:
    """Two graphs with the same temporaries are replayed side by side."""
    x, main, side = torch.ones(64, 128, device="cuda"), torch.cuda.current_stream(), torch.cuda.Stream()
    first, _ = captured(lambda: x.exp().sum())
    second, _ = captured(lambda: x.cos().sum(), None if fixed else first.pool())
    side.wait_stream(main)
    first.replay()
    with torch.cuda.stream(side):
        second.replay()
    torch.cuda.synchronize()


def replaced_graph_input(fixed: bool) -> None:
    """A graph's input is assigned anew, so the graph reads freed memory."""
    state = {"lengths": torch.zeros(8, device="cuda")}
    graph, _ = captured(lambda: state["lengths"] * 2)
    if fixed:
        state["lengths"] += 1
    else:
        state["lengths"] = state["lengths"] + 1
    graph.replay()
    torch.cuda.synchronize()


BUGS = (
    index_key_race,
    branch_only_in_the_graph,
    input_copied_beside_a_replay,
    graphs_that_share_a_pool,
    replaced_graph_input,
)
