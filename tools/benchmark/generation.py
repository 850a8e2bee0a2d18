"""Whole steps inside Generator.generate, with random weights of real models' shapes."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

import rtkernels.torch as rkt
from rtkernels.cli import measure
from rtkernels.generation import Generator
from tools.benchmark.attention import PEAK_BYTES_PER_US
from tools.benchmark.measure import Peers, Row
from tools.benchmark.models import random_model

PREFIX, NEW_TOKENS = 1024, 96


class Case(NamedTuple):
    model: str
    steps: Sequence[tuple[int, int, int]] = ()
    """The batch, the nodes and the prefix of each step to time."""
    auto_batches: Sequence[int] = ()
    """Those at which to time "auto" at its worst."""
    prefills: Sequence[tuple[int, int]] = ()
    """The prompts of a call, and their length."""
    dtype: str = "bfloat16"
    has_floors: bool = False
    """For experts, where the bytes depend on the routing."""


_ALONE = [(1, nodes, PREFIX) for nodes in (1, 64, 128)]
_BATCHED = [(8, 1, PREFIX), (8, 16, PREFIX), (256, 1, 128), (1, 64, 32768)]
CASES = (
    Case("SmolLM2-135M", _ALONE, auto_batches=(1, 8, 64)),
    Case("SmolLM2-360M", _ALONE),
    Case("Qwen3-8B", _ALONE + _BATCHED, auto_batches=(1, 8, 64), prefills=((64, 50), (64, 200), (16, 400), (1, 4096))),
    Case("DeepSeek-V3, 3 layers", _ALONE),
    Case("Gemma 3 1B", _ALONE[:2], auto_batches=(1,)),
    *(Case(name, _ALONE[:2]) for name in ("Qwen3.5-9B", "Gemma 3 4B", "Phi-3 mini", "Qwen3-8B, fp8", "Qwen3-8B, int4")),
    *(Case(name, _ALONE[1:2]) for name in ("Llama 3.2 1B", "Llama 3.2 1B, a token added")),
    Case("Qwen3-30B-A3B, 12 layers", _ALONE[:1]),
    Case("Kimi K2.6, 3 layers", [(1, nodes, PREFIX) for nodes in (1, 16, 64)], has_floors=True),
    Case("Qwen3-30B-A3B, 4 layers", _ALONE[:1], auto_batches=(1, 8)),
    Case("Qwen3-30B-A3B, 4 layers", _ALONE[:1], auto_batches=(1, 8), dtype="float16"),
)
_TARGETS = {
    "Qwen3-8B": {(1, 1): 5.8, (1, 64): 6.3, (8, 16): 7.4},
    "Qwen3.5-9B": {(1, 1): 6.2, (1, 64): 6.9},
    "Gemma 3 4B": {(1, 1): 3.5, (1, 64): 4.0},
    "Gemma 3 1B": {(1, 1): 1.5, (1, 64): 1.9},
    "Phi-3 mini": {(1, 1): 3.2, (1, 64): 3.9},
    "Qwen3-8B, fp8": {(1, 64): 4.1},
    "Qwen3-8B, int4": {(1, 1): 2.8, (1, 64): 3.7},
    "Qwen3-30B-A3B, 12 layers": {(1, 1): 1.1},
}
"""In ms, by batch and nodes, after PREFIX."""


def rows(peers: Peers) -> Iterator[Row]:
    for case in CASES:
        model = random_model(case.model, case.dtype)
        name = case.model if case.dtype == "bfloat16" else f"{case.model}, {case.dtype}"
        for step in case.steps:
            row = _step(model, name, *step)
            yield _with_floor(row, model, *step) if case.has_floors else row
        for batch, length in case.prefills:
            yield _prefill(model, name, batch, length)
        for batch in case.auto_batches:
            yield _auto_at_its_worst(model, name, batch)


def _step(model: Any, name: str, batch: int, nodes: int, prefix: int) -> Row:
    prompts = measure.random_prompts(model, batch, prefix)
    step_ms = measure.time_steps(model, prompts, NEW_TOKENS, budget=nodes - 1).step_ms
    target = _TARGETS.get(name, {}).get((batch, nodes)) if prefix == PREFIX else None
    return Row(f"a step, {name}", f"{batch} x {nodes} after {prefix:,} tokens", step_ms, "ms", target)


def _with_floor(row: Row, model: Any, batch: int, nodes: int, prefix: int) -> Row:
    """The same call again, counting the experts that its steps wake. The floor is for reading the weights in use."""
    run_experts, counts = rkt.experts, torch.zeros(2, device=model.device)
    total = model.config.n_routed_experts

    def counting(x: Any, chosen: Any, *arguments: Any, **options: Any) -> Any:
        if x.shape[:-1].numel() == batch * nodes:
            woken = (chosen.reshape(-1, 1) == torch.arange(total, device=x.device)).any(0).sum()
            counts.add_(torch.stack([woken, woken.sign()]))
        return run_experts(x, chosen, *arguments, **options)

    with mock.patch.object(rkt, "experts", counting):
        measure.time_steps(model, measure.random_prompts(model, batch, prefix), NEW_TOKENS, budget=nodes - 1)
    woken, sizes = float(counts[0] / counts[1]), {name: one.nbytes for name, one in model.state_dict().items()}
    routed = sum(size for name, size in sizes.items() if ".experts." in name)
    read = sum(sizes.values()) - model.get_input_embeddings().weight.nbytes - routed * (1 - woken / total)
    return dataclasses.replace(row, floor=read / PEAK_BYTES_PER_US / 1e3, note=f"{woken:.0f} experts woken in a layer")


def _prefill(model: Any, name: str, batch: int, length: int) -> Row:
    generator, prompts = Generator(model, budget=0, max_batch=batch), measure.random_prompts(model, batch, length)
    seconds = min(measure.time_call(generator.generate, prompts, 1).seconds for _ in range(3))
    return Row(f"a prefill, {name}", f"{batch} x {length:,} tokens", 1e3 * seconds, "ms")


def _auto_at_its_worst(model: Any, name: str, batch: int) -> Row:
    """Its slower call over the faster plain one, at a temperature that makes every token a surprise."""
    prompts, surprising = measure.random_prompts(model, batch, 128), {"do_sample": True, "temperature": 100.0}
    generators = {budget: Generator(model, budget=budget, max_batch=batch) for budget in (0, "auto")}
    seconds: dict[object, list[float]] = {budget: [] for budget in generators}
    for _ in range(3):  # in turns
        for budget, generator in generators.items():
            torch.manual_seed(0)  # so the first call captures every graph that the others need
            call = measure.time_call(generator.generate, prompts, NEW_TOKENS, top_k=0, **surprising)
            seconds[budget].append(call.seconds)
    plain, auto = seconds[0][1:], seconds["auto"][1:]
    times = [round(1e3 * one, 1) for one in plain + auto]
    note = f"{generator.path} path; {generator.stats.tokens_per_step:.3f} tokens a step; ms {times}"
    return Row(
        "auto over budget 0, nothing accepted", f"{name}, batch {batch}", max(auto) / min(plain), "x", 1.05, note=note
    )
