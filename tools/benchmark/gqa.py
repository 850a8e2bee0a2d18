"""tree_attention with Qwen3-8B's heads, in bf16, on shuffled pages, with the trees of the real drafts."""

import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import rtkernels as rk
from rtkernels.reference import attention as reference
from rtkernels.runtime.device import get_device
from tools.benchmark import gqa_peers
from tools.benchmark.attention import PEAK_BYTES_PER_US, PEAK_FLOPS_PER_US, ROTATED_BYTES, repeated
from tools.benchmark.measure import Peers, Row, check, device_us, torch_us
from tools.benchmark.trees import DRAFTS

HEADS, KV_HEADS, WIDTH, PAGE_SIZE = 32, 8, 128, 64
SHAPES = list(itertools.product((1, 16), (1024, 16384), (17, 65, 257, 1025)))  # batch, prefix, nodes
SCALE = WIDTH**-0.5
MASKED, UNMASKED = ("masked SDPA", "FlexAttention"), "unmasked SDPA"

_KEYS, _VALUES, _QUERIES = np.random.default_rng(0).standard_normal((3, 4099, KV_HEADS, WIDTH), "f").astype("bfloat16")


class Problem:
    """Calls go through enough copies of the caches that none finds its tokens in L2."""

    def __init__(self, batch: int, prefix: int, nodes: int) -> None:
        self.prefix, self.nodes = prefix, nodes
        pages, drafts = batch * -(-(prefix + nodes) // PAGE_SIZE), (8 + np.arange(batch)) % 16
        self.host_table = np.random.default_rng(0).permutation(pages).reshape(batch, -1).astype(np.int32)
        token_bytes = 2 * _KEYS[0].nbytes
        copies = max(2, int(np.ceil(ROTATED_BYTES / (pages * PAGE_SIZE * token_bytes))))
        keys, values = (
            repeated(rows, copies * pages * PAGE_SIZE).reshape(copies, pages, PAGE_SIZE, KV_HEADS, WIDTH)
            for rows in (_KEYS, _VALUES)
        )
        self.caches = list(zip(keys, values, strict=True))
        self.q = repeated(_QUERIES, batch * nodes * HEADS // KV_HEADS).reshape(batch, nodes, HEADS, WIDTH)
        self.table, self.prefix_lens = rk.to_device(self.host_table), rk.to_device([prefix] * batch, np.int32)
        self.tree = rk.tree_from_parents(
            *(rk.to_device(DRAFTS[name][drafts, :nodes]) for name in ("tokens", "parents"))
        )
        self.o = rk.empty(self.q.shape, "bfloat16")
        seen = batch * nodes * prefix + int((DRAFTS["depths"][drafts, :nodes] + 1).sum())
        self.flops, self.bytes = 4 * WIDTH * HEADS * seen, batch * (prefix + nodes) * token_bytes + 2 * self.q.nbytes
        self.floor = max(self.flops / PEAK_FLOPS_PER_US, self.bytes / PEAK_BYTES_PER_US)
        self.calls = copies * -(-10 // copies)
        self._wanted = {b: self._reference(b) for b in {0, batch - 1}}

    def _reference(self, b: int) -> Any:
        """The first and last head of request b, over the first caches."""
        page, offset = np.divmod(np.arange(self.prefix + self.nodes), PAGE_SIZE)
        slots = (self.host_table[b, page] * PAGE_SIZE + offset) % len(_KEYS)
        q, mask = self.q[b].numpy()[None, :, [0, -1]], self.tree.mask[b].numpy()[None]
        keys, values = (rows[:, None, [0, -1]] for rows in (_KEYS, _VALUES))
        prefix, size = np.array([[self.prefix], [self.nodes]])
        return reference.tree_attention(q, keys, values, slots[None], prefix, mask, size, SCALE)[0][0]

    def check(self, read: Callable[[int], Any], who: str, tolerance: float = 5e-3) -> None:
        for b, wanted in self._wanted.items():
            error, size = (np.linalg.norm(o, axis=-1) for o in (read(b)[:, [0, -1]].astype(float) - wanted, wanted))
            check((error <= tolerance * size).all(), f"{who}'s attention for request {b}")

    def time(self, backend: str) -> float:
        plan = rk.plan_attention(self.prefix_lens, self.tree, HEADS, kv_heads=KV_HEADS)
        caches, workspace = itertools.cycle(self.caches), rk.Workspace()

        def attend() -> None:
            keys, values = next(caches)
            arrays = (self.q, keys, values, self.table, self.prefix_lens, self.tree)
            rk.tree_attention(*arrays, scale=SCALE, plan=plan, backend=backend, out=self.o, workspace=workspace)

        self.o.fill(np.nan)
        attend()
        self.check(lambda b: self.o[b].numpy(), backend)
        return device_us(attend, self.calls, 9)


def rows(peers: Peers) -> Iterator[Row]:
    hopper, ratios = get_device().arch == "sm_90a", []
    for batch, prefix, nodes in SHAPES:
        problem, case = Problem(batch, prefix, nodes), f"B {batch}, N {nodes}, {prefix // 1024}k"
        ours, others = problem.time("auto"), _peer_times(problem, peers.torch) if peers.torch else {}
        notes = [f"{problem.flops / ours / 1e6:.0f} TFLOP/s, {problem.bytes / ours / 1e3:.0f} GB/s"]
        notes += [f"{name} didn't run" for name in (*MASKED, UNMASKED) if peers.torch and name not in others]
        target = min((others[name] for name in MASKED if name in others), default=None)
        if hopper:
            ratios += [ours / others[UNMASKED]] if UNMASKED in others else []
            others["portable"] = problem.time("portable")
        yield Row("grouped-query attention", case, ours, "us", target, problem.floor, others, "; ".join(notes))
    if len(ratios) == len(SHAPES):
        mean = statistics.geometric_mean(ratios)
        yield Row("grouped-query attention, summary", "over unmasked SDPA, geometric mean", mean, "x", 1.5)


def _peer_times(problem: Problem, torch: Any) -> dict[str, float]:
    """Each peer's fastest way. They get dense keys and values, and masks, all made beforehand."""
    q, table = torch.from_dlpack(problem.q), torch.from_dlpack(problem.table)
    dense = [
        [gqa_peers.pad_to_blocks(torch, torch.from_dlpack(one)[table].flatten(1, 2).transpose(1, 2)) for one in pair]
        for pair in problem.caches
    ]
    sees = torch.from_dlpack(rk.formats.dense_mask(problem.tree))
    ways = {
        MASKED[0]: gqa_peers.sdpa(torch, q, KV_HEADS, problem.prefix, sees),
        MASKED[1]: gqa_peers.flex(torch, q, KV_HEADS, problem.prefix, sees),
        UNMASKED: gqa_peers.sdpa(torch, q, KV_HEADS, problem.prefix, None),
    }

    def time(name: str, way: gqa_peers.Way) -> float | None:
        try:
            o = way.as_ours(way.attend(*dense[0]))
        except RuntimeError as error:  # a backend that doesn't take these arguments
            print(f"{name}, {way.name}: {str(error).strip().splitlines()[0][:100]}", file=sys.stderr)
            return None
        if name in MASKED:
            problem.check(lambda b: o[b].float().cpu().numpy(), f"{name}, {way.name}", tolerance=2e-2)
        turn = itertools.cycle(dense)
        return torch_us(torch, lambda: way.attend(*next(turn)), problem.calls, 3)

    times = {name: [us for way in ways[name] if (us := time(name, way))] for name in ways}
    return {name: min(found) for name, found in times.items() if found}
