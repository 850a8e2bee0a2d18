import dataclasses
import functools

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.debug.nvidia.sass import disassemble
from rtkernels.dispatch.run import plan_for
from rtkernels.ops.layers import linear_hopper, linear_portable
from rtkernels.ops.layers.linear_product import QUANTIZED
from rtkernels.runtime.device import get_device
from tests.ops.layers.cases import assert_rounded, normal, on_gpu
from tests.ops.layers.quantized_cases import FORMATS, on_device, quantized, rounded

INT4, ZERO_POINTS, _, FP8, *_, FINE = FORMATS


@pytest.fixture(params=["hopper", "portable"])
def backend(request, cuda):
    if request.param == "hopper" and get_device().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return request.param


def check(multiply, kind, tokens, lengths, depth, dtype):
    """The bound is one rounding of the result, and float32's error where the terms cancel."""
    rng = np.random.default_rng(tokens)
    weights, exact = zip(*(quantized(rng, (n, depth), dtype, **FORMATS[kind]) for n in lengths), strict=True)
    x, biases = normal(rng, (tokens, depth), dtype), [normal(rng, (n,), dtype) for n in lengths]
    bias = np.concatenate(biases).astype(float)
    keeps_weights = multiply.keywords.get("backend") == "hopper" and "fp8" in kind and kind != FINE
    exact = np.concatenate(exact)
    wanted = x.astype(float) @ (exact if keeps_weights else rounded(exact, dtype).astype(float)).T
    assert_rounded(multiply(x, weights, biases), wanted + bias, 1, np.abs(wanted) + np.abs(bias) + depth**0.5)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_reference(kind, dtype):
    check(functools.partial(rk.quantized_linear, device="cpu"), kind, 3, (136, 8), 416, dtype)


@pytest.mark.every_case
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format(backend, kind):
    check(
        functools.partial(rk.quantized_linear, backend=backend, device="cuda"), kind, 3, (136, 8, 24), 416, "bfloat16"
    )


@pytest.mark.parametrize("kind", [ZERO_POINTS, FP8])
@pytest.mark.parametrize(
    ("tokens", "lengths", "depth", "dtype"),
    [
        (5, (72,), 6176, "bfloat16"),  # on the emulator's four SMs: three splits, whose rings wrap
        (1, (8,), 32, "bfloat16"),
        (33, (904,), 288, "bfloat16"),  # three consumers, and two waves
        (260, (72,), 544, "float16"),
        on_gpu(64, (4096, 1024, 1024), 4096, "bfloat16"),
        on_gpu(17, (4096,), 12288, "float16"),
        on_gpu(2049, (4104,), 1056, "bfloat16"),
    ],
)
def test_sizes(backend, kind, tokens, lengths, depth, dtype):
    multiply = functools.partial(rk.quantized_linear, backend=backend, constant_weight=True, device="cuda")
    check(multiply, kind, tokens, lengths, depth, dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_value_is_rounded_once_and_a_nan_spoils_its_row(backend, dtype):
    values = np.arange(256, dtype=np.uint8).view("float8_e4m3fn").reshape(8, 32)
    values = np.concatenate([np.where(np.isnan(values), values[0, 0], values)] * 4 + [values])
    scales = np.random.default_rng(0).uniform(0.01, 9, (40, 1)).astype("f")
    got = rk.quantized_linear(np.eye(32, dtype=dtype), rk.Quantized(values, scales), backend=backend, device="cuda")
    got, wanted = np.asarray(got).T.astype(float), values.astype(float) * scales
    assert np.isnan(got).all(1).tolist() == (bad := np.isnan(wanted).any(1)).tolist()
    assert (abs(got - wanted) <= abs(wanted.astype(dtype) - wanted) + 2**-15 * abs(wanted))[~bad].all()


def test_fp8_keeps_tokens_of_any_size_and_their_small_values(backend):
    weight = rk.Quantized(np.eye(64, dtype="float8_e4m3fn"), np.ones((1, 1), "f"))
    sizes = 2.0 ** (np.array([-50, 0, 17, 100])[:, None] - np.arange(64) // 2)
    x = (np.random.default_rng(0).uniform(1, 1.99, (4, 64)) * sizes).astype("bfloat16")
    x = np.concatenate([x, 0 * x[:1], x[:2]])
    x[-2:, 5] = np.inf, np.nan
    got = np.asarray(rk.quantized_linear(x, weight, backend=backend, device="cuda"))
    np.testing.assert_array_equal(got[:-2], x[:-2])
    assert not np.isfinite(got[-2:]).any()


@pytest.mark.parametrize("kind", [ZERO_POINTS, FP8])
@pytest.mark.parametrize("lengths", [(2 * 136,), (136, 136)], ids=["joined", "paired"])
def test_a_gate_gives_the_bits_of_gated_activation(backend, kind, lengths):
    rng = np.random.default_rng(0)
    weights = [on_device(quantized(rng, (n, 256), "bfloat16", **FORMATS[kind])[0]) for n in lengths]
    multiply = functools.partial(rk.quantized_linear, rk.to_device(normal(rng, (7, 256), "bfloat16")), backend=backend)
    assert (
        multiply(weights, activation="silu").numpy().tobytes()
        == rk.gated_activation(multiply(weights)).numpy().tobytes()
    )


@pytest.mark.parametrize("kind", [INT4, FP8])
@pytest.mark.parametrize(("rows", "depth"), [(72, 800), on_gpu(4096, 4096), on_gpu(24576, 4096)])
def test_a_token_has_the_same_bits_among_any_others(backend, kind, rows, depth):
    rng = np.random.default_rng(1)
    weight, x = (
        on_device(quantized(rng, (rows, depth), "bfloat16", **FORMATS[kind])[0]),
        normal(rng, (140, depth), "bfloat16"),
    )
    together = rk.quantized_linear(rk.to_device(x), weight, backend=backend).numpy()
    for some in (slice(139, 140), slice(3, 23), slice(70, 134)):
        assert (
            rk.quantized_linear(rk.to_device(x[some]), weight, backend=backend).numpy().tobytes()
            == together[some].tobytes()
        )


@pytest.mark.parametrize(("kind", "format"), list(zip((FP8, INT4, ZERO_POINTS), QUANTIZED, strict=True)))
def test_every_portable_tile_gives_the_same_bits(cuda, monkeypatch, kind, format):
    rng, results = np.random.default_rng(2), set()
    weight, x = quantized(rng, (136, 672), "bfloat16", **FORMATS[kind])[0], normal(rng, (20, 672), "bfloat16")
    for shape in linear_portable.QUANTIZED_SHAPES[format]:
        monkeypatch.setitem(linear_portable.QUANTIZED_SHAPES, format, [shape])
        plan_for.cache_clear()
        results.add(rk.quantized_linear(rk.to_device(x), on_device(weight), backend="portable").numpy().tobytes())
    plan_for.cache_clear()
    assert len(results) == 1


@pytest.mark.every_case
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize(("dtype", "powers"), [("bfloat16", (-60, 30)), ("float16", (-24, 11))])
def test_int4_is_rounded_as_in_a_dequantised_copy_at_any_scale(backend, dtype, powers, zero_points):
    rng = np.random.default_rng(4)
    values, zeros = (rng.integers(-(2**31), 2**31, shape, np.int32) for shape in ((64, 8), (8, 2)))
    scales = (rng.choice([-1, 1], (64, 2)) * 2 ** rng.uniform(*powers, (64, 2))).astype(dtype)
    multiply = functools.partial(rk.quantized_linear, np.eye(64, dtype=dtype))
    weight = rk.Quantized(values, scales, zeros if zero_points else None)
    np.testing.assert_array_equal(multiply(weight, backend=backend, device="cuda"), multiply(weight, device="cpu"))


@pytest.mark.parametrize(
    "variant", [one for one in linear_hopper.variants(*QUANTIZED) if "linear" in one.file], ids=lambda one: one.entry
)
def test_the_assembler_keeps_the_wgmmas_in_batches(variant):
    code = disassemble(variant.kernel._program.binary("sm_90a").cubin).code
    waits = sum(one.opcode.startswith("WARPGROUP.DEPBAR") for one in code)
    assert 0 < 4 * waits <= sum(one.name == "HGMMA" for one in code)


def test_wrong_arguments_are_named(device):
    rng, x = np.random.default_rng(3), np.ones((2, 256), "bfloat16")
    int4, fp8 = (quantized(rng, (16, 256), "bfloat16", **FORMATS[kind])[0] for kind in (ZERO_POINTS, FP8))
    changed = dataclasses.replace
    for weight, error, message in [
        (x, TypeError, "weight holds a ndarray; it should be a Quantized"),
        (None, TypeError, "weight holds a NoneType"),
        (changed(int4, values=x), TypeError, "weight is bfloat16"),
        (changed(int4, values=int4.values[:, :16]), ValueError, r"it should be \[N, 32\], as x is 256 wide"),
        (changed(int4, scales=None), TypeError, "come with scales"),
        (changed(int4, scales=int4.scales.astype("f")), TypeError, "scales is float32; it should be bfloat16"),
        (changed(int4, scales=int4.scales[:8]), ValueError, r"scales has shape \[8, 2\].*each group"),
        (changed(fp8, scales=np.ones((1, 3), "f")), ValueError, r"scales has shape \[1, 3\].*each block"),
        (changed(fp8, scales=np.ones((1, 16), "f")), ValueError, r"scales has shape \[1, 16\]"),
        (changed(int4, zero_points=int4.zero_points[:1]), ValueError, r"zero_points has shape \[1, 2\]"),
        (changed(fp8, zero_points=int4.zero_points), TypeError, "only int4 has them"),
        ((int4, changed(int4, zero_points=None)), ValueError, "they should be alike"),
    ]:
        with pytest.raises(error, match=message):
            rk.quantized_linear(x, weight, device=device)
