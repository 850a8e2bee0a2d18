"""The host's time for a call on a shape that it hasn't seen, as in an engine whose batch keeps changing."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import rtkernels as rk
from rtkernels.runtime.driver import call, cu
from tools.benchmark.measure import Row

BATCHES, NODES, VOCAB, PAGES = range(2, 102), 8, 4096, 64


def calls(batch: int, workspace: rk.Workspace) -> dict[str, Callable[[], object]]:
    """A step's operations, with all that the engine would own made beforehand. Every request is padding."""

    def zeros(*shape: int, dtype: str = "bfloat16") -> Any:
        return rk.empty(shape, dtype).fill(0)

    tree, logits = rk.Tree.empty(batch, NODES - 1), zeros(batch, NODES, VOCAB)
    table, lens, slots = zeros(batch, 4, dtype="int32"), zeros(batch, dtype="int32"), zeros(batch, NODES, dtype="int64")
    q, k, (keys, values) = zeros(batch, NODES, 32, 128), zeros(batch, NODES, 8, 128), zeros(2, PAGES, 16, 8, 128)
    x, cos_sin = zeros(batch, NODES, 256), zeros(64, 128, dtype="float32")
    shared: dict[str, Any] = {"workspace": workspace}
    lens.fill(-1), slots.fill(-1)
    return {
        "build_tree_from_logits": partial(rk.build_tree_from_logits, logits, NODES - 1, out=tree, **shared),
        "tree_slots": partial(rk.tree_slots, tree, table, lens, 16, out=(slots, zeros(batch, NODES, dtype="int64"))),
        "add_rms_norm": partial(rk.add_rms_norm, x, zeros(256), out=x),
        "rope_store_kv": partial(rk.rope_store_kv, q, k, k, cos_sin, slots, slots, keys, values, out=q),
        "tree_attention": partial(
            rk.tree_attention, q, keys, values, table, lens, tree, scale=1.0, out=zeros(*q.shape), **shared
        ),
        "sample_tokens": partial(
            rk.sample_tokens, logits, temperature=0.8, seeds=1, out=zeros(batch, NODES, dtype="int32"), **shared
        ),
    }


def rows() -> Iterator[Row]:
    workspace = rk.Workspace()
    for work in calls(BATCHES.stop, workspace).values():  # loads the kernels, and grows the workspace
        work()
    times: dict[str, list[tuple[float, float]]] = {}
    for batch in BATCHES:
        for name, work in calls(batch, workspace).items():
            times.setdefault(name, []).append((_once_us(work), _once_us(work)))
        call(cu.cuCtxSynchronize)
    for name, pairs in times.items():
        first, again = map(statistics.median, zip(*pairs, strict=True))
        yield Row("a new shape", name, first, "us", 150, peers={"again": again})


def _once_us(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - began)
