"""The fused layer kernels at Qwen3-8B's sizes, beside the same steps in torch as transformers writes them."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import rtkernels as rk
from rtkernels.runtime.device import get_device
from tools.benchmark import linear
from tools.benchmark.kv import H100_COPY_BYTES_PER_US, PAGE_SIZE, random_bf16
from tools.benchmark.measure import Peers, Row, check, device_us, launch_floor_us, replay_us, torch_us

HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD_SIZE, LAYERS = 4096, 12288, 32, 8, 128, 36
QKV_PARTS = np.s_[:, :HEADS], np.s_[:, HEADS:-KV_HEADS], np.s_[:, -KV_HEADS:]
PREFILL = 16384
"""Tokens enough that no array stays in L2."""


def rows(peers: Peers) -> Iterator[Row]:
    floor = launch_floor_us()
    for case in (_norm, _rope, _activation):
        for tokens in (1, 64, 512, PREFILL):
            yield case(peers.torch, tokens, floor)
    if peers.torch:
        yield from _between_products(peers.torch)
        if get_device().arch == "sm_90a":
            yield from linear.rows(peers.torch)


def _row(name: str, tokens: int, moved: int, floor: float, ours: Callable[[], object], torch: Any, theirs: Any) -> Row:
    calls = 5 if tokens == PREFILL else 50
    time, peers = device_us(ours, calls), {"torch": torch_us(torch, theirs, calls // 5)} if torch else {}
    case, note = f"{tokens:,} token{'s' * (tokens > 1)}", ""
    if tokens == PREFILL:
        floor, note = moved / H100_COPY_BYTES_PER_US, f"{moved / time / 1e6:.2f} TB/s"
    return Row(name, case, time, floor=floor, peers=peers, note=note)


def _check_close(ours: rk.DeviceArray, expected: Any, what: str) -> None:
    check(np.allclose(ours.numpy().astype(np.float32), expected.astype(np.float32), 2**-6, 2**-6), what)


def _tensors(torch: Any, *arrays: rk.DeviceArray) -> list[Any]:
    return [torch.from_dlpack(array) if torch else None for array in arrays]


def _torch_norm(x: Any, weight: Any) -> Any:
    wide = x.float()
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def _norm(torch: Any, tokens: int, floor: float) -> Row:
    (x, residual), weight = random_bf16((2, tokens, HIDDEN)), random_bf16((HIDDEN,))
    expected = rk.add_rms_norm(x[-1].numpy(), weight.numpy(), residual=residual[-1].numpy(), device="cpu")
    out = rk.add_rms_norm(x, weight, residual=residual)
    _check_close(out[-1], expected, "add_rms_norm")
    ours = partial(rk.add_rms_norm, x, weight, residual=residual, out=out)
    a, b, w = _tensors(torch, x, residual, weight)
    return _row("add_rms_norm", tokens, 4 * x.nbytes, floor, ours, torch, lambda: _torch_norm(a + b, w))


def _rope_arguments(tokens: int) -> list[rk.DeviceArray]:
    """cos_sin, positions, slots and the two caches, for one request on shuffled pages."""
    pages, positions = -(-tokens // PAGE_SIZE), np.arange(tokens)
    slots = np.random.default_rng(0).permutation(pages)[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    angles = (1000 + positions[:, None]) * 1e6 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    cos_sin = rk.to_device(np.hstack([np.cos(angles), np.sin(angles)]), np.float32)
    caches = rk.empty((2, pages, PAGE_SIZE, KV_HEADS, HEAD_SIZE), "bfloat16")
    return [cos_sin, rk.to_device(positions, np.int32), rk.to_device(slots, np.int32), *caches]


def _rope(torch: Any, tokens: int, floor: float) -> Row:
    qkv, weight = random_bf16((tokens, HEADS + 2 * KV_HEADS, HEAD_SIZE)), random_bf16((HEAD_SIZE,))
    cos_sin, _, slots, k_cache, v_cache = where = _rope_arguments(tokens)
    ours = partial(rk.rope_store_kv, *(qkv[part] for part in QKV_PARTS), *where, q_weight=weight, k_weight=weight)
    out, last, caches = ours(), qkv[-1:].numpy(), np.zeros((2, 1, 1, KV_HEADS, HEAD_SIZE), "bfloat16")
    on_host = (*(last[part] for part in QKV_PARTS), cos_sin[-1:].numpy(), [0], [0], *caches)
    expected = rk.rope_store_kv(*on_host, q_weight=weight.numpy(), k_weight=weight.numpy(), device="cpu")
    _check_close(out[-1:], expected, "rope_store_kv")
    for cache, stored in zip((k_cache, v_cache), caches, strict=True):
        _check_close(cache[divmod(int(slots.numpy()[-1]), PAGE_SIZE)], stored, "rope_store_kv's cache")

    theirs = _torch_rope(torch, *_tensors(torch, qkv, weight, cos_sin, slots, k_cache, v_cache)) if torch else None
    return _row("rope_store_kv", tokens, 2 * qkv.nbytes + cos_sin.nbytes, floor, partial(ours, out=out), torch, theirs)


def _torch_rope(torch: Any, qkv: Any, weight: Any, cos_sin: Any, slots: Any, k_cache: Any, v_cache: Any) -> Any:
    """transformers looks the angles up once for all layers, so that isn't timed."""
    cos, sin = (half.repeat(1, 2)[:, None].bfloat16() for half in cos_sin.chunk(2, 1))
    (q, k, v), slots = (qkv[part] for part in QKV_PARTS), slots.long()

    def rotate(heads: Any) -> Any:
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    def work() -> Any:
        k_cache.flatten(0, 1).index_copy_(0, slots, rotate(_torch_norm(k, weight)))
        v_cache.flatten(0, 1).index_copy_(0, slots, v)
        return rotate(_torch_norm(q, weight))

    return work


def _activation(torch: Any, tokens: int, floor: float) -> Row:
    x = random_bf16((tokens, 2 * INTERMEDIATE))
    out = rk.gated_activation(x)
    _check_close(out[-1], rk.gated_activation(x[-1].numpy(), device="cpu"), "gated_activation")
    ours, (gate, up) = (
        partial(rk.gated_activation, x, out=out),
        _tensors(torch, x[:, :INTERMEDIATE], x[:, INTERMEDIATE:]),
    )
    moved = x.nbytes + out.nbytes
    return _row("gated_activation", tokens, moved, floor, ours, torch, lambda: torch.nn.functional.silu(gate) * up)


def _between_products(torch: Any) -> Iterator[Row]:
    """What a layer's four calls add to its four cuBLAS products, with PDL on. Attention is left out."""
    import rtkernels.torch as rkt

    def normal(*shape: int) -> Any:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * shape[-1] ** -0.5

    # Three layers' weights are twenty times what L2 holds.
    qkv_width = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
    shapes = [(qkv_width, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    layers = [[normal(*shape) for shape in shapes] for _ in range(3)] * (LAYERS // 3)
    norms = [normal(LAYERS, 2, width) + 1 for width in (HIDDEN, HEAD_SIZE)]

    def fused(x: Any, residual: Any, where: list[Any]) -> None:
        for (qkv, o, gate_up, down), (before, after), (q_norm, k_norm) in zip(layers, *norms, strict=True):
            heads = (rkt.add_rms_norm(x, before, residual=residual) @ qkv.T).unflatten(1, (-1, HEAD_SIZE))
            q = rkt.rope_store_kv(*(heads[part] for part in QKV_PARTS), *where, q_weight=q_norm, k_weight=k_norm)
            x = rkt.add_rms_norm(q.flatten(1) @ o.T, after, residual=residual)
            x = rkt.gated_activation(x @ gate_up.T) @ down.T

    def products(x: Any, gated: Any) -> None:
        for qkv, o, gate_up, down in layers:
            _ = x @ qkv.T, x @ o.T, x @ gate_up.T, gated @ down.T

    def graph_of(work: Callable[[], None]) -> Any:
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph

    for tokens in (1, 64, 128):
        x, residual, gated = normal(tokens, HIDDEN), normal(tokens, HIDDEN), normal(tokens, INTERMEDIATE)
        where = _tensors(torch, *_rope_arguments(tokens))
        graphs = graph_of(partial(fused, x, residual, where)), graph_of(partial(products, x, gated))
        turns = [[replay_us(graph.replay, torch.cuda.current_stream(), 3) for graph in graphs] for _ in range(3)]
        added, alone = statistics.median(a - b for a, b in turns), statistics.median(b for _, b in turns)
        case = f"{LAYERS} layers, {tokens} token{'s' * (tokens > 1)}"
        yield Row("all three, between cuBLAS products", case, added, note=f"the products alone take {alone:,.0f}")
