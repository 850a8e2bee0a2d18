"""Inputs and checks that the paged-cache tests share."""

import numpy as np

import rtkernels as rk

PAGE_SIZES = [1 << bits for bits in range(9)]
WIDTHS = {"mla": (576, 512), "index": (128, 128), "index_fp8": (128, 128)}  # of x, and of the weight


def random_bytes(rng, shape, dtype):
    """Any bit pattern, NaN included."""
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()


def assert_same_bytes(actual, expected):
    actual = np.asarray(actual)
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(np.frombuffer(array.tobytes(), np.uint8) for array in (actual, expected)))


def shuffled_table(rng, batch, tokens, page_size):
    """Room for `tokens` a request, in a cache of table.size pages."""
    columns = -(-tokens // page_size)
    return rng.permutation(batch * columns).reshape(batch, columns).astype(np.int32)


def tree_of(depths, sizes):
    return rk.Tree(None, None, depths, None, None, None, None, sizes, None)


def accepted_of(counts, path):
    return rk.Accepted(counts, path, None, None)


def empty_cache(rng, kind, pages, page_size, dtype="bfloat16"):
    if kind == "index_fp8":
        return random_bytes(rng, (pages, page_size, 132), np.uint8)
    return random_bytes(rng, (pages, page_size, WIDTHS[kind][0]), dtype)


def store_inputs(rng, kind, shape, room, dtype="bfloat16", weight_dtype="bfloat16"):
    """x, weight, cos_sin, positions and slots. Rows differ widely in size, and some slots are negative."""
    width, normed = WIDTHS[kind]
    x = rng.standard_normal((*shape, width)) * 10 ** rng.uniform(-3, 2, (*shape, 1))
    angles = rng.uniform(0, 7, (50, 32))
    slots = rng.choice(room, shape, replace=False)
    return [
        x.astype(dtype),
        rng.uniform(-2, 2, normed).astype(weight_dtype),
        np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32),
        rng.integers(0, 50, shape, np.int32),
        np.where(rng.random(shape) < 0.15, -1 - slots, slots).astype(np.int32),
    ]


def store(kind, *arrays, **options):
    return (rk.store_mla_kv if kind == "mla" else rk.store_index_k)(*arrays, **options)


def token_bytes(cache, fp8):
    """[slots, bytes], written out apart from the library's own indexing. An fp8 key is its values, then its scale."""
    pages = np.ascontiguousarray(cache).reshape(len(cache), -1).view(np.uint8)
    if not fp8:
        return pages.reshape(len(cache) * cache.shape[1], -1).copy()
    values, scales = np.hsplit(pages, [pages.shape[1] // 132 * 128])
    return np.hstack([values.reshape(-1, 128), scales.reshape(-1, 4)])


def exact_rows(kind, x, weight, cos_sin, positions, eps=1e-6, interleaved=True, hadamard=True):
    """The stores' arithmetic in float64, by other means: complex numbers, and the Hadamard matrix."""
    rows, normed = x.astype(np.float64), WIDTHS[kind][1]
    rms = np.sqrt(np.linalg.norm(rows[:, :normed], axis=1, keepdims=True) ** 2 / normed + eps)
    rows[:, :normed] *= weight.astype(np.float64) / rms
    real = rows.shape[1] - 64 + np.arange(32) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else 32)
    turned = (rows[:, real] + 1j * rows[:, imaginary]) * (cos_sin[positions, :32] + 1j * cos_sin[positions, 32:])
    rows[:, real], rows[:, imaginary] = turned.real, turned.imag
    if kind != "mla" and hadamard:
        rows = rows @ (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128)) / np.sqrt(128)
    return rows


def assert_stored(kind, after, before, inputs, scale=None, **options):
    """Each stored value is a nearest one to the exact result, but for float32's error. No other byte has changed.

    A token with a slot but no position is stored as zeros, but for MLA's rotated keys, which are NaN.
    """
    x, weight, cos_sin, positions, slots = map(np.asarray, inputs)
    got, old = (token_bytes(np.asarray(cache), kind == "index_fp8") for cache in (after, before))
    stored, placed = (slots >= 0) & (slots < len(old)), (positions >= 0) & (positions < len(cos_sin))
    x, positions = np.where(placed[..., None], x, np.zeros_like(x)), np.where(placed, positions, 0)
    np.testing.assert_array_equal(np.delete(got, slots[stored], 0), np.delete(old, slots[stored], 0))

    got, exact = got[slots[stored]], exact_rows(kind, x[stored], weight, cos_sin, positions[stored], **options)
    if kind == "index_fp8":
        scales = np.maximum(np.abs(exact).max(1, keepdims=True), 1e-4) / 448
        np.testing.assert_allclose(got[:, 128:].copy().view(np.float32), scales, 2e-6)
        got, exact = got[:, :128].copy().view("float8_e4m3fn"), exact / scales
    else:
        got, exact = got.view(before.dtype), exact if scale is None else np.clip(exact / scale, -448, 448)
    if kind == "mla":
        assert np.isnan(got[~placed[stored], 512:]).all()
        got[~placed[stored], 512:] = 0
    best, slack = np.abs(exact.astype(got.dtype).astype(float) - exact), 2e-6 * np.abs(exact).max(1, keepdims=True)
    assert (np.abs(got.astype(float) - exact) <= best + slack).all()
