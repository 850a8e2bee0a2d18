"""`linear` beside cuBLAS, for Qwen3-8B's products. The layers suite runs it."""

import itertools
from collections.abc import Iterator
from typing import Any

import rtkernels as rk
from tools.benchmark.attention import PEAK_BYTES_PER_US, ROTATED_BYTES
from tools.benchmark.measure import Row, check, device_us, torch_us

WEIGHTS = {
    "q, k and v": (6144, 4096),
    "o": (4096, 4096),
    "gate and up": (24576, 4096),
    "down": (4096, 12288),
    "head": (151936, 4096),
}


def rows(torch: Any) -> Iterator[Row]:
    for name, (features, depth) in WEIGHTS.items():
        copies = int(ROTATED_BYTES / (2 * features * depth)) + 1  # so that no call finds its weights in L2
        weights = _normal(torch, (copies, features, depth), depth**-0.5)
        for tokens in (1, 32, 64, 128, 256):
            yield _row(torch, f"linear, {name}", list(weights), _normal(torch, (tokens, depth), 1.0))


def _normal(torch: Any, shape: tuple[int, ...], deviation: float) -> rk.DeviceArray:
    array = rk.empty(shape, "bfloat16")
    torch.from_dlpack(array).normal_(std=deviation)
    torch.cuda.synchronize()
    return array


def _row(torch: Any, group: str, weights: list[rk.DeviceArray], x: rk.DeviceArray) -> Row:
    out, torchs_x, calls = rk.linear(x, weights[0]), torch.from_dlpack(x), len(weights) * -(-4 // len(weights))
    turn = itertools.pairwise(itertools.cycle(weights))
    torchs_turn = itertools.cycle([torch.from_dlpack(one) for one in weights])
    check(torch.allclose(torch.from_dlpack(out), torchs_x @ next(torchs_turn).T, 2**-6, 2**-6), group)

    def product(weight: rk.DeviceArray, following: rk.DeviceArray | None = None) -> None:
        rk.linear(x, weight, constant_weight=True, next_weight=following, out=out)

    peers = {
        "cuBLAS": torch_us(torch, lambda: torchs_x @ next(torchs_turn).T, calls),
        "no next_weight": device_us(lambda: product(next(turn)[0]), calls, 9),
    }
    ours = device_us(lambda: product(*next(turn)), calls, 9)
    case, size = f"{x.shape[0]} token{'s' * (x.shape[0] > 1)}", weights[0].nbytes
    return Row(group, case, ours, floor=size / PEAK_BYTES_PER_US, peers=peers, note=f"{size / ours / 1e6:.2f} TB/s")
