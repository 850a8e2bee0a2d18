import math

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.layers.cases import assert_nearly_the_same_bits, assert_rounded, normal, on_gpu
from tests.ops.paged import assert_same_bytes

GATES = {  # what multiplies x
    "silu": lambda x: (1 + np.tanh(x / 2)) / 2,
    "gelu_tanh": lambda x: (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "gelu": np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2),
}


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [
        ("silu", "bfloat16"),
        ("gelu_tanh", "float16"),
        ("gelu", "bfloat16"),
        on_gpu("silu", "float16"),
        on_gpu("gelu_tanh", "bfloat16"),
        on_gpu("gelu", "float16"),
    ],
)
def test_every_finite_gate_against_float64(device, activation, dtype):
    gate = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(2, 4, -1)
    gate = np.where(np.isfinite(gate.astype("f")), gate, gate[0, 0, 0])
    up = np.random.default_rng(0).uniform(-1, 1, gate.shape).astype(dtype)
    gated = rk.gated_activation(np.dstack([gate, up]), activation=activation, device=device)
    product = gate.astype(float) * up.astype(float)
    exact = product * GATES[activation](gate.astype(float))
    assert_rounded(gated, exact, 2, np.abs(exact) + 1e-3 * np.abs(product))  # float32 loses a tail's last digits


@pytest.mark.parametrize("shape", [(16,), (3, 2 * 1032), (2, 0, 32)])
def test_kernel_and_reference_round_alike(cuda, shape):
    x = normal(np.random.default_rng(1), shape, "bfloat16")
    assert_nearly_the_same_bits(rk.gated_activation(x, device=cuda), rk.gated_activation(x, device="cpu"))


def test_strided_rows(cuda):
    rng = np.random.default_rng(2)
    x, before = normal(rng, (3, 5, 56), "bfloat16"), normal(rng, (3, 2, 40), "bfloat16")
    out = rk.to_device(before)
    rk.gated_activation(rk.to_device(x)[::-1, 1::2, 8:], out=out[..., 8:32])
    before[..., 8:32] = rk.gated_activation(x[::-1, 1::2, 8:], device=cuda)
    assert_same_bytes(out, before)


def test_wrong_arguments_are_named(device):
    with pytest.raises(ValueError, match=r"x has shape \[2, 24\].*2 \* I a multiple of 16"):
        rk.gated_activation(np.ones((2, 24), "e"), device=device)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        rk.gated_activation(np.ones((2, 32), "e"), activation="relu", device=device)
