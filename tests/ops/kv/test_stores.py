"""store_mla_kv and store_index_k. The reference and the kernels are both held to a float64 computation."""

import itertools

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.paged import PAGE_SIZES, WIDTHS, assert_stored, empty_cache, store, store_inputs, token_bytes
from tests.support import KERNELS

FLOATS = ["bfloat16", "float16", "float32"]
each_kind = pytest.mark.parametrize("kind", WIDTHS)


def type_pairs():
    """Every kernel. The emulator, which is slow to build one, runs enough of them to see each type."""
    emulated = {("mla", "float16", "float16"), ("index_fp8", "float32", "uint8")}
    caches = [("mla", "bfloat16"), ("mla", "float16"), ("index", "bfloat16"), ("index_fp8", "uint8")]
    for (kind, stored), dtype in itertools.product(caches, FLOATS):
        case = (kind, dtype, stored)
        everywhere = case in emulated or (dtype == "bfloat16" and stored != "float16")
        yield pytest.param(*case, marks=[] if everywhere else pytest.mark.gpu)


@pytest.mark.parametrize(("kind", "dtype", "stored"), list(type_pairs()))
def test_arithmetic_and_host_caches(device, kind, dtype, stored):
    rng = np.random.default_rng(0)
    for weight_dtype, interleaved, hadamard in itertools.product(FLOATS, [True, False], [True, False]):
        options = {"interleaved": interleaved} | ({"eps": 1e-3 * hadamard} if kind == "mla" else {"hadamard": hadamard})
        inputs, before = store_inputs(rng, kind, (3, 7), 32, dtype, weight_dtype), empty_cache(rng, kind, 4, 8, stored)
        cache = before.copy()
        assert store(kind, *inputs, cache, **options, device=device) is None
        assert_stored(kind, cache, before, inputs, **options)


@each_kind
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_page_sizes_and_strided_host_caches(device, kind, page_size):
    rng = np.random.default_rng(page_size)
    pages = 2 + 32 // page_size
    inputs, before = store_inputs(rng, kind, (19,), pages * page_size), empty_cache(rng, kind, pages, page_size)
    cache = np.asfortranarray(before)
    store(kind, *inputs, cache, device=device)
    assert_stored(kind, cache, before, inputs)


@pytest.mark.parametrize("dtype", ["bfloat16", *(pytest.param(name, marks=pytest.mark.gpu) for name in FLOATS[1:])])
@pytest.mark.parametrize("scale", [1, 0.004])
def test_an_fp8_mla_cache_holds_the_quotient_saturated(device, dtype, scale):
    rng = np.random.default_rng(7)
    inputs, before = store_inputs(rng, "mla", (3, 7), 32, dtype), empty_cache(rng, "mla", 4, 8, "float8_e4m3fn")
    cache = before.copy()
    rk.store_mla_kv(*inputs, cache, cache_scale=scale, device=device)
    assert_stored("mla", cache, before, inputs, scale=scale)


@pytest.mark.parametrize("kind", ["mla", "index"])
def test_float32_caches_are_for_the_cpu(cuda, kind):
    rng = np.random.default_rng(8)
    inputs, before = store_inputs(rng, kind, (5,), 8, "float32"), empty_cache(rng, kind, 2, 4, "float32")
    cache = before.copy()
    with pytest.raises(TypeError, match="cache is float32, which only the CPU takes"):
        store(kind, *inputs, cache, device=cuda)
    store(kind, *inputs, cache, device="cpu")
    assert_stored(kind, cache, before, inputs)


def test_the_fp8_page_by_hand(device):
    x, cos_sin = np.zeros((2, 128)), np.repeat([[1.0, 0.0]], 32, 1)
    x[0, :4] = 8, -8, 0, 0
    cache = np.full((2, 2 * 132), 0xEE, np.uint8)
    weight = [56, 28] + [1] * 126
    rk.store_index_k(x, weight, cos_sin, [0, 0], [3, 0], cache, eps=3, hadamard=False, device=device)
    assert cache[1, :256].tolist() == [0xEE] * 128 + [0x7E, 0xF6] + [0] * 126  # 448 and -224
    assert cache[0, :256].tolist() == [0] * 128 + [0xEE] * 128
    scales = cache[:, 256:].copy().view(np.float32)
    np.testing.assert_allclose([scales[1, 1], scales[0, 0]], [0.5, 1e-4 / 448], 1e-6)
    assert (cache[0, 260:] == 0xEE).all() and (cache[1, 256:260] == 0xEE).all()


def test_fp8_rounding_at_every_tie_and_beside_it(cuda):
    coarse = np.arange(2**16, dtype=np.uint32) << 16
    values = np.concatenate([coarse - 1, coarse, coarse + 1]).view(np.float32)
    values = np.resize(values[(np.abs(values) > 2**-12) & (np.abs(values) < 2**10)], 2**15)
    values[-6:] = 0, -0.0, 1e-40, np.inf, -np.inf, np.nan
    packed, rounded = rk.empty(values.size // 4, np.uint32), rk.empty(values.size, np.uint8)
    rk.Kernel(KERNELS / "e4m3.cuh", "to_e4m3").launch(packed.size // 256, 256, rk.to_device(values), packed, rounded)
    expected = values.clip(-448, 448).astype("float8_e4m3fn").view(np.uint8)
    np.testing.assert_array_equal(packed.numpy().view(np.uint8), expected)
    np.testing.assert_array_equal(rounded.numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "stored"), [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float8_e4m3fn")]
)
def test_an_mla_row_that_overflows_is_stored_as_zeros_and_a_nan_key(device, dtype, stored):
    rng = np.random.default_rng(9)
    x, weight, cos_sin, positions, _ = store_inputs(rng, "mla", (8,), 8, dtype)
    clean, cache = np.zeros((2, 1, 8, 576), stored)
    rk.store_mla_kv(x, weight, cos_sin, positions, np.arange(8), clean, device=device)
    bad = [1, 2, 4, 5, 6]
    x[bad, [0, 511, 300, 512, 575]] = np.inf, -np.inf, np.nan, np.inf, np.nan
    rk.store_mla_kv(x, weight, cos_sin, positions, np.arange(8), cache, device=device)
    assert (cache[0, bad, :512] == 0).all() and np.isnan(cache[0, bad, 512:]).all()
    assert np.delete(cache, bad, 1).tobytes() == np.delete(clean, bad, 1).tobytes()


def test_a_latent_that_overflows_only_as_it_is_rounded_counts_too(device):
    x, cache = np.eye(1, 576, 77, "float16"), np.ones((1, 1, 576), "float16")
    rk.store_mla_kv(x, np.full(512, 6e4), np.ones((1, 64)), [0], [0], cache, device=device)
    assert (cache[..., :512] == 0).all() and np.isnan(cache[..., 512:]).all()


@pytest.mark.parametrize("kind", ["index", "index_fp8"])
def test_nan_stays_nan_in_its_own_row(device, kind):
    rng = np.random.default_rng(1)
    x, weight, cos_sin, positions, _ = store_inputs(rng, kind, (4,), 4)
    x[1, 5], cache = np.nan, empty_cache(rng, kind, 1, 4)
    store(kind, x, weight, cos_sin, positions, np.arange(4), cache, device=device)
    assert_stored(kind, cache, cache, [x, weight, cos_sin, positions, [0, -1, 2, 3]])
    if kind == "index_fp8":
        key = token_bytes(cache, True)[1]
        assert np.isnan(key[:128].view("float8_e4m3fn")).all() and np.isnan(key[128:].view(np.float32))
    else:
        assert np.isnan(cache[0, 1]).all()


@each_kind
def test_on_the_device_a_bad_position_spoils_its_row_and_a_bad_slot_nothing(cuda, kind):
    rng = np.random.default_rng(2)
    inputs, before = store_inputs(rng, kind, (11,), 16), empty_cache(rng, kind, 4, 4)
    inputs[3] = np.array([49, 0, 0, 0, 0, 0, 50, -1, 2**32, -(2**63), 0])
    inputs[4] = np.array([15, 16, 2**32 + 1, -(2**32) + 2, 2**63 - 1, -1, 3, 4, 5, 6, 0])
    inputs[0][1:-3] = np.nan
    cache = rk.to_device(before)
    store(kind, *map(rk.to_device, inputs), cache)
    assert_stored(kind, cache, before, inputs)


@each_kind
@pytest.mark.parametrize("tokens", [np.s_[:], np.s_[:, 1:], np.s_[::-1, ::2], np.s_[:, 2], np.s_[1, 2], np.s_[:0]])
def test_strided_device_arrays(cuda, kind, tokens):
    rng = np.random.default_rng(3)
    x, weight, cos_sin, positions, slots = store_inputs(rng, kind, (3, 18), 64)
    x = rk.to_device(np.dstack([x[..., :8], x]))[..., 8:]
    inputs = [x[tokens], rk.to_device(weight), rk.to_device(np.hstack([cos_sin] * 2))[:, 64:]]
    inputs += [rk.to_device(positions, np.int64)[tokens], rk.to_device(slots)[tokens]]
    before = empty_cache(rng, kind, 32, 4 if kind == "index_fp8" else 8)
    part = np.s_[1::2] if kind == "index_fp8" else np.s_[::2, 1::2]
    cache = rk.to_device(before)
    store(kind, *inputs, cache[part])
    after = cache.numpy()
    assert_stored(kind, after[part], before[part], inputs)
    after[part] = before[part]
    assert after.tobytes() == before.tobytes()


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("index_fp8", 2101),
        *(pytest.param(kind, 9001 if kind == "mla" else 80005, marks=pytest.mark.gpu) for kind in WIDTHS),
    ],
)
def test_more_tokens_than_the_gpu_has_threads_for(cuda, kind, tokens):
    rng = np.random.default_rng(4)
    inputs, before = store_inputs(rng, kind, (tokens,), tokens), empty_cache(rng, kind, tokens // 64 + 1, 64)
    cache = before.copy()
    store(kind, *inputs, cache, device=cuda)
    assert_stored(kind, cache, before, inputs)


@pytest.mark.parametrize(
    ("kind", "name", "value", "error", "message"),
    [
        ("mla", "x", np.zeros((2, 512)), ValueError, r"x has shape \[2, 512\]; it should be \[..., 576\]"),
        ("mla", "weight", np.ones(576), ValueError, r"weight has shape \[576\]; it should be \[512\]"),
        ("mla", "cos_sin", np.ones((9, 32)), ValueError, r"cos_sin has shape \[9, 32\]"),
        ("mla", "slots", [0], ValueError, r"slots has shape \[1\]; it should be \[2\]"),
        ("mla", "slots", [0, 8], ValueError, r"slots\[1\] is 8; it should be below the cache's 8 slots"),
        ("index", "positions", [0, 50], ValueError, r"positions\[1\] is 50"),
        ("mla", "cache", np.zeros((2, 4, 576), "d"), TypeError, "cache is float64; it should be bfloat16 or float16"),
        ("mla", "cache_scale", 2, ValueError, "cache_scale is 2.0, but only an fp8 cache is scaled"),
        ("mla", "cache", np.zeros((2, 3, 576), "e"), ValueError, "the page size of cache is 3"),
        ("mla", "cache", np.broadcast_to(np.float16(0), (2, 4, 576)), ValueError, "cache is updated in place"),
        ("index", "cache", np.zeros((2, 4, 128), "B"), ValueError, r"should be \[pages, page_size \* 132\]"),
        ("index", "eps", -1.0, ValueError, "eps is -1.0"),
        ("index", "hadamard", "no", TypeError, "hadamard is 'no'"),
    ],
)
def test_bad_arguments_are_named(device, kind, name, value, error, message):
    rng = np.random.default_rng(5)
    arguments = dict(zip(["x", "weight", "cos_sin"], store_inputs(rng, kind, (2,), 8), strict=False))
    arguments |= {"positions": [0, 1], "slots": [0, 1], "cache": empty_cache(rng, kind, 2, 4), name: value}
    with pytest.raises(error, match=message):
        store(kind, **arguments, device=device)


def test_layouts_that_need_a_copy_are_refused(cuda):
    x, *others = map(rk.to_device, store_inputs(np.random.default_rng(6), "index", (2,), 8))
    cache, wide = rk.empty((2, 4, 128), "bfloat16"), rk.empty((2, 4, 256), "bfloat16")
    for given, into, message in [
        (wide[0, :2, ::2], cache, "x has strides .* last axis should be dense"),
        (wide[0, :2, 4:132], cache, "x has rows that don't start on 16-byte"),
        (x, wide[..., 2:130], "cache has rows that don't start on 16-byte"),
        (x, rk.empty((2, 4, 144), np.uint8)[..., :132], "an fp8 page should be dense"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.store_index_k(given, *others, into)
