"""Qwen3-8B's four products of a layer in fp8 and int4, and Qwen3-30B-A3B's experts, beside torch's kernels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Quantized
from rtkernels.ops.layers.quantized import arrays_of
from tools.benchmark.attention import PEAK_BYTES_PER_US, ROTATED_BYTES
from tools.benchmark.linear import PRODUCTS
from tools.benchmark.measure import Peers, Row, check, torch_us

TOKENS, GROUP = (1, 16, 64), 128
HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
LAYER_TARGETS = {"fp8": (72, 74, 80), "int4": (50, 52, 70)}
EXPERT_TARGETS = {"bf16": (36, 280, 420), "fp8": (None,) * 3, "int4": (20, 100, 150)}


def rows(peers: Peers) -> Iterator[Row]:
    for kind, targets in LAYER_TARGETS.items():
        yield from _layer(kind, targets, peers.wanted)
    for kind, its_targets in EXPERT_TARGETS.items():
        yield from _experts(kind, its_targets, peers.wanted)


def _layer(kind: str, targets: Sequence[float | None], with_peer: bool) -> Iterator[Row]:
    """torch gets each product's weights joined, and is spared the activation, and in fp8 quantising its input."""
    products = [one for name, one in PRODUCTS.items() if name != "head"]
    copies = int(ROTATED_BYTES / sum(sum(lengths) * depth / 2 for lengths, depth, _ in products)) + 1
    products *= copies
    weights = [tuple(_weight(kind, length, depth) for length in lengths) for lengths, depth, _ in products]
    size = sum(_nbytes(one) for parts in weights for one in parts) / copies
    for tokens, target in zip(TOKENS, targets, strict=True):
        ours, theirs = list[Any](), list[Any]()
        for (lengths, depth, activation), parts, then in zip(products, weights, weights[1:] + weights, strict=False):
            x, ahead = _normal(tokens, depth), tuple(one.values for one in then)
            _check_first_rows(x, parts[0], kind)
            options: dict[str, Any] = {"activation": activation, "constant_weight": True, "next_weight": ahead}
            ours.append(functools.partial(rkt.quantized_linear, x, parts, **options))
            theirs += [_torchs_product(kind, x, sum(lengths))] if with_peer else []
        peers = {"torch": _time(theirs) / copies} if with_peer else {}
        case, floor = f"{tokens} token{'s' * (tokens > 1)}", size / PEAK_BYTES_PER_US
        yield Row(f"a layer's products, {kind}", case, _time(ours) / copies, target=target, floor=floor, peers=peers)


def _check_first_rows(x: Tensor, weight: Quantized, kind: str) -> None:
    rows = Quantized(weight.values[:GROUP], weight.scales[: GROUP * len(weight.scales) // len(weight.values)])
    wanted = rkt.quantized_linear(x.cpu(), _moved(rows, Tensor.cpu))
    slack = 2**-6 * float(wanted.std())  # the reference rounds each weight, which Hopper doesn't in fp8
    check(torch.allclose(rkt.quantized_linear(x, weight)[:, :GROUP].cpu(), wanted, 2**-6, slack), f"{kind} linear")


def _torchs_product(kind: str, x: Tensor, rows: int) -> Callable[[], Any]:
    """In fp8 with one scale, which is its fastest."""
    values = _weight(kind, rows, x.shape[1]).values
    if kind == "fp8":
        one = torch.ones(()).cuda()
        return functools.partial(torch._scaled_mm, x.to(values.dtype), values.T, one, one, out_dtype=x.dtype)
    packed = torch._convert_weight_to_int4pack(values.view(torch.uint8), 8)
    return functools.partial(torch._weight_int4pack_mm, x, packed, GROUP, _normal(x.shape[1] // GROUP, rows, 2))


def _experts(kind: str, targets: Sequence[float | None], with_peer: bool) -> Iterator[Row]:
    """From routing to the weighted sum. Each call has other tokens, so few find an expert in L2."""
    router = _normal(EXPERTS, HIDDEN) * HIDDEN**-0.5
    stacks = _weight(kind, EXPERTS, 2 * WIDTH, HIDDEN), _weight(kind, EXPERTS, HIDDEN, WIDTH)

    def mix(x: Tensor) -> Any:
        return rkt.experts(x, *rkt.route_experts(x, router, TOP_K), *stacks)

    for tokens, target in zip(TOKENS, targets, strict=True):
        inputs = _normal(max(4, 64 // tokens), tokens, HIDDEN)
        chosen, shares = rkt.route_experts(inputs, router, TOP_K)
        its_stacks = [_moved(one, lambda array, at=chosen[0, 0]: array[at].cpu()) for one in stacks]
        wanted = rkt.experts(inputs[0, :1].cpu(), torch.arange(TOP_K).int()[None], shares[0, :1].cpu(), *its_stacks)
        check(torch.allclose(mix(inputs[0])[:1].cpu(), wanted, 2**-5, 2**-7), f"{kind} experts")
        ours, peers = _time([functools.partial(mix, x) for x in inputs]) / len(inputs), {}
        if with_peer and kind == "bf16":
            theirs = [_torchs_experts(one.flatten(), stacks) for one in chosen]
            peers["two _grouped_mm alone"] = _time([*itertools.chain(*theirs)]) / len(inputs)
        woken = sum(len(one.unique()) for one in chosen) / len(inputs)
        floor = woken / EXPERTS * sum(map(_nbytes, stacks)) / PEAK_BYTES_PER_US
        case = f"{tokens} token{'s' * (tokens > 1)}"
        yield Row(f"experts, {kind}", case, ours, target=target, floor=floor, peers=peers, note=f"{woken:.0f} woken")


def _torchs_experts(chosen: Tensor, stacks: Sequence[Tensor]) -> list[Callable[[], Any]]:
    ends = chosen.bincount(minlength=EXPERTS).cumsum(0).int()
    return [functools.partial(torch._grouped_mm, _normal(len(chosen), one.shape[2]), one.mT, ends) for one in stacks]


def _weight(kind: str, *shape: int) -> Any:
    """Of a size that keeps a product's results near 1."""
    *outer, rows, depth = shape
    if kind == "bf16":
        return _normal(*shape) * depth**-0.5
    if kind == "fp8":
        scales = (torch.rand(*outer, -(-rows // GROUP), depth // GROUP, device="cuda") + 0.5) * depth**-0.5
        return Quantized(_normal(*shape).to(torch.float8_e4m3fn), scales)
    scales = (torch.rand(*outer, rows, depth // GROUP, device="cuda") + 0.5) * depth**-0.5 / 4
    values = torch.empty(*outer, rows, depth // 2, dtype=torch.uint8, device="cuda").random_(256)
    return Quantized(values.view(torch.int32), scales.bfloat16())


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _moved(weight: Any, move: Callable[..., Tensor]) -> Any:
    return Quantized(move(weight.values), move(weight.scales)) if isinstance(weight, Quantized) else move(weight)


def _nbytes(weight: Any) -> int:
    return sum(one.nbytes for one in arrays_of(weight) if one is not None)


def _time(calls: Sequence[Callable[[], Any]]) -> float:
    return torch_us(torch, lambda: [call() for call in calls], 2)
