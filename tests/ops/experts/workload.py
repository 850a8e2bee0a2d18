"""This family's parts of the sanitizers' workload."""

import itertools

import numpy as np

import rtkernels as rk
from tests.ops.layers.cases import HALVES, normal
from tests.ops.layers.quantized_cases import FORMATS, on_device, quantized
from tests.ops.layers.workload import KINDS


def experts():
    rng = np.random.default_rng(0)
    for dtype, kind, tokens in itertools.product(HALVES, (None, *KINDS), (1, 3, 45)):
        weights = [
            on_device(quantized(rng, shape, dtype, **FORMATS[kind])[0])
            if kind
            else rk.to_device(normal(rng, shape, dtype))
            for shape in ((6, 64, 160), (6, 160, 32))
        ]
        x, router = (
            rk.to_device(normal(rng, (tokens, 160), dtype)),
            rk.to_device(normal(rng, (6, 160), "f" if kind else dtype)),
        )
        routed = rk.route_experts(x, router, 2, groups=3, top_groups=2, slots=rk.to_device(np.arange(tokens) - 1))
        rk.experts(x, *routed, *weights, shared=x).numpy()
    for dtype, count in itertools.product(HALVES, (130, 390)):
        x, router = (rk.to_device(normal(rng, (rows, 160), dtype)) for rows in (3, count))
        rk.route_experts(x, router, 8)[0].numpy()


PARTS = (experts,)
