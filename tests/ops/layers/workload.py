"""This family's parts of the sanitizers' workload."""

import itertools

import numpy as np

import rtkernels as rk
from rtkernels.runtime.device import get_device
from tests.ops.layers.cases import HALVES, normal
from tests.ops.layers.quantized_cases import FORMATS, on_device, quantized

KINDS = ("int4 by 32", "int4 by 128, zero points", "fp8 by block")
"""One for each family of kernels."""


def layers():
    rng = np.random.default_rng(0)

    def values(*shape):
        return rk.to_device(normal(rng, shape, dtype))

    for dtype in HALVES:
        for hidden in (72, 1032, 4104, 8200):
            rk.add_rms_norm(values(3, hidden), values(hidden), residual=values(3, hidden)).numpy()
        for activation in ("silu", "gelu_tanh", "gelu"):
            rk.gated_activation(values(3, 2 * 72), activation=activation).numpy()
        rk.gate_heads(values(3, 9, 96), values(3, 9, 96), weight=values(96)).numpy()
        rk.delta_gates(values(3, 65), values(3, 65), values(65), values(65))[0].numpy()
        for stored, (size, width) in itertools.product((dtype, "float8_e4m3fn"), ((96, 48), (96, 22), (512, 512))):
            where = map(rk.to_device, (np.ones((5, width), "f"), [4, 0, 5], [7, -1, 0]))
            caches = (rk.empty((2, 4, 3, size), stored) for _ in range(2))
            heads = values(3, 9, size), values(3, 3, size), values(3, 3, size)
            rk.rope_store_kv(*heads, *where, *caches, q_weight=values(size)).numpy()


def linear():
    backends = ("hopper", "portable") if get_device().arch == "sm_90a" else ("portable",)
    for backend, dtype, tokens in itertools.product(backends, HALVES, (3, 17, 33, 65, 129)):
        large = rk.empty((1601, 4104), dtype).fill(1)
        half = 72 * get_device().sm_count
        for lengths, depth, activation in (
            ((24,), 1736, None),
            ((2 * half,), 8, "silu"),
            ((half + 8, 24, 8), 136, None),
            ((40, 40), 1736, "silu"),
            *(((rows * get_device().sm_count,), 8, None) for rows in (64, 128)),
        ):
            x = rk.empty((tokens, depth), dtype).fill(1)
            weight, bias = ([rk.empty((n, *rest), dtype).fill(1) for n in lengths] for rest in ((depth,), ()))
            options = {"activation": activation, "constant_weight": tokens == 33, "next_weight": [large] * len(lengths)}
            rk.linear(x, weight, bias, backend=backend, **options).numpy()


def quantized_linear():
    rng, sms = np.random.default_rng(0), get_device().sm_count
    backends = ("hopper", "portable") if get_device().arch == "sm_90a" else ("portable",)
    for dtype, kind in itertools.product(HALVES, KINDS):
        for rows, depth, activation in ((48, 1824, "silu"), (144 * sms, 32, None), (64 * sms, 32, None)):
            weight = on_device(quantized(rng, (rows, depth), dtype, **FORMATS[kind])[0])
            for backend, tokens in itertools.product(backends, (3, 9, 17, 33, 129)):
                x = rk.empty((tokens, depth), dtype).fill(1)
                rk.quantized_linear(x, weight, activation=activation, backend=backend).numpy()


PARTS = (layers, linear, quantized_linear)
MATMUL_LAUNCHES = {"linear": 120, "quantized_linear": 270}
"""Of those parts, on Hopper."""
