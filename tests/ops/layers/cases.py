"""Inputs and checks that the layer tests share."""

import ml_dtypes
import numpy as np
import pytest

HALVES = ["bfloat16", "float16"]


def on_gpu(*values):
    """A case that needs one more kernel, which the emulator is slow to build."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def normal(rng, shape, dtype, spread=0):
    """Rows differ in size by up to `spread` powers of ten either way."""
    return (rng.standard_normal(shape) * 10 ** rng.uniform(-spread, spread, (*shape[:-1], 1))).astype(dtype)


def exact_norm(rows, weight, eps):
    rows = rows.astype(float)
    return rows * weight.astype(float) / np.sqrt(np.mean(rows**2, -1, keepdims=True) + eps)


def assert_rounded(actual, exact, roundings, size=None):
    """Within so many roundings of the float64 result, each relative to `size`: by default the result's own."""
    actual = np.asarray(actual)
    limits = ml_dtypes.finfo(actual.dtype)
    size = np.maximum(np.abs(exact) if size is None else size, float(limits.smallest_normal) * 4)
    assert actual.shape == exact.shape
    assert (np.abs(actual.astype(float) - exact) <= size * (roundings * float(limits.eps) / 2 + 2e-6)).all()


def assert_nearly_the_same_bits(actual, expected):
    """A float32 sum in another order changes a rounding now and then. Rounding at another step would change a fifth."""
    actual = np.asarray(actual)
    assert actual.dtype == expected.dtype
    assert np.count_nonzero(actual != expected) <= 2 + 0.01 * expected.size
