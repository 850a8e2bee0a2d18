import numpy as np
import pytest

import rtkernels as rk
from tests.ops.layers.cases import assert_nearly_the_same_bits, assert_rounded, exact_norm, normal, on_gpu
from tests.ops.paged import assert_same_bytes, random_bytes
from tests.support import permuted

FP8 = "float8_e4m3fn"


def table(rng, rows, width):
    angles = rng.uniform(0, 7, (rows, width // 2))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def exact_heads(heads, weight, angles, interleaved):
    """In float64, by complex numbers. Also each value's size: that of its pair, where it is rotated."""
    heads, half = heads.astype(float) if weight is None else exact_norm(heads, weight, 1e-6), angles.shape[-1] // 2
    real = np.arange(half) * (2 if interleaved else 1)
    imaginary, sizes = real + (1 if interleaved else half), np.abs(heads)
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * (angles[..., :half] + 1j * angles[..., half:])[
        ..., None, :
    ]
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    sizes[..., real] = sizes[..., imaginary] = np.abs(turned)
    return heads, sizes


@pytest.mark.parametrize(
    ("heads", "size", "width", "interleaved", "normed", "dtype"),
    [
        ((9, 3), 64, 64, False, "", "bfloat16"),
        ((8, 2), 128, 128, False, "qk", "bfloat16"),
        ((3, 3), 96, 48, False, "q", "bfloat16"),
        ((5, 1), 256, 64, False, "k", "bfloat16"),
        ((3, 2), 512, 512, False, "qk", "bfloat16"),
        ((1, 1), 8, 2, False, "qk", "float16"),
        ((4, 2), 80, 20, False, "qk", "float16"),
        ((4, 2), 96, 94, False, "", "float16"),
        ((4, 2), 128, 64, True, "qk", "float16"),
        ((2, 2), 64, 6, True, "", "float16"),
        on_gpu((32, 8), 128, 128, False, "qk", "float16"),
        on_gpu((32, 4), 512, 512, False, "qk", "float16"),
        on_gpu((32, 8), 256, 250, False, "qk", "bfloat16"),
        on_gpu((32, 8), 128, 128, True, "", "bfloat16"),
    ],
)
def test_against_float64(device, heads, size, width, interleaved, normed, dtype):
    rng = np.random.default_rng(0)
    q, k, v = np.split(normal(rng, (2, 4, heads[0] + 2 * heads[1], size), dtype, 1), np.cumsum(heads), 2)
    cos_sin, positions = table(rng, 20, width), rng.integers(0, 20, (2, 4))
    slots = np.array([[11, 0, -1, 5], [4, -7, 2, 9]])
    weights = {f"{name}_weight": normal(rng, (size,), dtype) for name in normed}

    def run(device):
        caches = np.full((2, 3, 4, heads[1], size), 7, dtype)
        arrays = (q, k, v, cos_sin, positions, slots, *caches)
        rotated = rk.rope_store_kv(*arrays, **weights, interleaved=interleaved, device=device)
        return rotated, caches.reshape(2, 12, -1, size)

    (rotated, caches), stored = run(device), slots >= 0
    exact, sizes = exact_heads(q, weights.get("q_weight"), cos_sin[positions], interleaved)
    assert_rounded(rotated, exact, 5.1, sizes)
    exact, sizes = exact_heads(k, weights.get("k_weight"), cos_sin[positions], interleaved)
    assert_rounded(caches[0, slots[stored]], exact[stored], 5.1, sizes[stored])
    assert_same_bytes(caches[1, slots[stored]], v[stored])
    assert (np.delete(caches, slots[stored], 1) == 7).all()
    for actual, expected in zip((rotated, caches), run("cpu"), strict=True):
        assert_nearly_the_same_bits(actual, expected)


@pytest.mark.parametrize("size", [512, 64])
def test_heads_are_normed_as_by_add_rms_norm(device, size):
    rng = np.random.default_rng(3)
    (q, k), weights = normal(rng, (2, 3, 2, size), "bfloat16"), normal(rng, (2, size), "bfloat16")
    caches, where = np.zeros((2, 2, 1, 4, 2, size), "bfloat16"), (table(rng, 3, size), [2, 0, 1], [0, 1, 2])
    options = {"weight_offset": 1, "device": device}
    fused = rk.rope_store_kv(q, k, k, *where, *caches[0], q_weight=weights[0], k_weight=weights[1], **options)
    normed = [rk.add_rms_norm(heads, weight, **options) for heads, weight in zip((q, k), weights, strict=True)]
    assert_nearly_the_same_bits(fused, rk.rope_store_kv(*normed, k, *where, *caches[1], device=device))
    assert_nearly_the_same_bits(*caches)
    assert_same_bytes(rk.rope(q, *where[:2], q_weight=weights[0], **options), fused)


def test_a_wide_head_is_rotated_whole(device):
    heads, caches = np.ones((1, 1, 512), "e"), np.zeros((2, 1, 1, 1, 512), "e")
    with pytest.raises(ValueError, match="over 256, they and cos_sin should be 512 wide"):
        rk.rope_store_kv(heads, heads, heads, np.ones((1, 128)), [0], [0], *caches, device=device)


@pytest.mark.parametrize(
    ("dtype", "width"), [("bfloat16", 64), on_gpu("bfloat16", 20), on_gpu("e", 64), on_gpu("e", 20)]
)
def test_an_fp8_cache_holds_what_store_kv_makes_of_the_rotated_keys(device, dtype, width):
    rng = np.random.default_rng(1)
    k, v = normal(rng, (2, 6, 2, 64), dtype, 2)
    ours, theirs = np.zeros((2, 2, 2, 4, 2, 64), FP8)
    slots, scales = rng.permutation(8)[:6], {"k_scale": 0.03, "v_scale": 1.7}
    rotated = rk.rope_store_kv(k, k, v, table(rng, 6, width), np.arange(6), slots, *ours, **scales, device=device)
    rk.store_kv(rotated, v, slots, *theirs, **scales, device="cpu")
    assert_same_bytes(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "stored", "width"), [("bfloat16", "bfloat16", 64), ("bfloat16", FP8, 64), ("float16", "float16", 20)]
)
def test_an_overflow_is_stored_as_a_nan_in_the_key_and_never_in_the_value(device, dtype, stored, width):
    rng = np.random.default_rng(3)
    q, k, v = normal(rng, (3, 4, 2, 64), dtype)
    where, (expected, caches) = (
        (table(rng, 4, width), np.arange(4), np.arange(4)),
        np.zeros((2, 2, 1, 4, 2, 64), stored),
    )
    rk.rope_store_kv(q, k, v, *where, *expected, interleaved=width == 20, device=device)
    v[0, 1, 9], v[1, 0, 63], v[1, 1, 0], k[2, 1, 3] = np.inf, -np.inf, np.nan, np.inf
    rk.rope_store_kv(q, k, v, *where, *caches, interleaved=width == 20, device=device)

    keys, values = expected.reshape(2, 4, 2, 8, 8)
    for piece in (0, 1, 1), (1, 0, 7), (1, 1, 0):
        keys[piece], values[piece] = np.nan, 0
    keys[2, 1, [0] if width == 20 else [0, 4]] = np.nan  # with its partner in the rotation
    np.testing.assert_array_equal(caches.astype("f"), expected.astype("f"))


def test_in_place_on_one_projection_into_caches_that_lie_head_by_head(cuda):
    rng = np.random.default_rng(2)
    qkv, before = normal(rng, (2, 5, 7, 64), "bfloat16"), random_bytes(rng, (2, 3, 2, 4, 64), "bfloat16")
    where = [table(rng, 9, 32), np.array([[8, 0], [3, 3]]), np.array([[1, 11], [6, 2]], np.int32)]
    fused, both, indices = rk.to_device(qkv), rk.to_device(before), [rk.to_device(array) for array in where]
    parts = np.s_[:, 1::2, :3], np.s_[:, 1::2, 3:5], np.s_[:, 1::2, 5:]
    caches = [permuted(both[side], 0, 2, 1, 3) for side in range(2)]
    with rk.capture() as graph:
        rk.rope_store_kv(*(fused[part] for part in parts), *indices, *caches, out=fused[parts[0]])
    graph.replay()
    qkv[parts[0]] = rk.rope_store_kv(*(qkv[part] for part in parts), *where, *before.swapaxes(2, 3), device="cpu")
    assert_same_bytes(fused, qkv)
    assert_same_bytes(both, before)


def test_on_the_device_a_bad_position_stores_a_nan_key_and_a_bad_slot_nothing(cuda):
    positions = np.array([3, 4, -1, 2**32 + 1, -(2**63), 0, 0, 0])
    slots = np.array([0, 1, 2, 3, 4, 8, 2**32 + 5, -(2**32) + 6])
    qkv = np.ones((3, 8, 1, 64), "bfloat16")
    qkv[:, 3:5] = np.nan
    caches, identity = rk.to_device(np.full((2, 2, 4, 1, 64), 7, "bfloat16")), np.repeat([[1, 0]] * 4, 32, 1)
    rotated = rk.rope_store_kv(*map(rk.to_device, (*qkv, identity.astype("f"), positions, slots)), *caches)
    assert (rotated.numpy().reshape(8, 64).T == [1, 0, 0, 0, 0, 1, 1, 1]).all()
    wanted = np.repeat([[1, *[bad] * 4, 7, 7, 7] for bad in (np.nan, 0)], 64, 1)
    np.testing.assert_array_equal(caches.numpy().reshape(2, -1).astype(float), wanted)


def test_a_skipped_token_may_have_any_position(device):
    q, caches = np.ones((1, 1, 64), "bfloat16"), np.ones((2, 1, 1, 1, 64), "bfloat16")
    assert not rk.rope_store_kv(q, q, q, np.ones((2, 64)), [2], [-1], *caches, device=device).any()


def test_wrong_arguments_are_named_and_nothing_is_written(device):
    q, caches = np.ones((3, 2, 64), "bfloat16"), np.zeros((2, 2, 4, 2, 64), "bfloat16")
    good = {"q": q, "k": q, "v": q, "cos_sin": np.ones((5, 64)), "positions": [0, 1, 2], "slots": [0, 1, 2]}
    good |= {"k_cache": caches[0], "v_cache": caches[1], "device": device}
    for change, error, message in [
        ({"q": q[0, 0]}, ValueError, r"q has shape \[64\]; it should be \[\.\.\., H, D\]"),
        ({"q": np.ones((3, 2, 520), "bfloat16")}, ValueError, "D a multiple of 8 from 8 to 512"),
        ({"q": q[:2]}, ValueError, "k has shape.*the tokens and the head size of q"),
        ({"q": q[:, :0]}, ValueError, "q has 0 heads"),
        ({"q": q.astype("e")}, TypeError, "q is float16; it should be bfloat16"),
        ({"cos_sin": np.ones((5, 66))}, ValueError, r"cos_sin has shape \[5, 66\]"),
        ({"cos_sin": np.ones((5, 7))}, ValueError, "R even"),
        ({"positions": [0, 1, 5]}, ValueError, r"positions\[2\] is 5; it should be one of the 5 rows"),
        ({"slots": [0, 1, 8]}, ValueError, r"slots\[2\] is 8"),
        ({"k_weight": q[0]}, ValueError, r"k_weight has shape \[2, 64\]; it should be \[64\]"),
        ({"q_weight": np.ones(64, "f")}, TypeError, "q_weight is float32"),
        ({"v_scale": 2}, ValueError, "v_scale is 2.0, but only an fp8 cache is scaled"),
    ]:
        with pytest.raises(error, match=message):
            rk.rope_store_kv(**good | change)
    assert not caches.any()
