import numpy as np
import pytest

import rtkernels as rk
from rtkernels.dispatch.operation import Operand
from rtkernels.ops.layers.base import VALUES
from rtkernels.ops.layers.linear import _rows_ahead
from rtkernels.runtime.layout import layout_of
from tests.ops.layers.cases import assert_rounded, normal, on_gpu


@pytest.fixture(autouse=True)
def hopper(request):
    if "cuda" in request.fixturenames or request.node.callspec.params.get("device") == "cuda":
        request.getfixturevalue("cuda")
        if rk.runtime.device.get_device().arch != "sm_90a":
            pytest.skip("needs a Hopper GPU")


def arrays(tokens, features, depth, dtype="bfloat16"):
    rng = np.random.default_rng(tokens)
    return [normal(rng, shape, dtype) for shape in ((tokens, depth), (features, depth), (features,))]


@pytest.mark.parametrize(
    ("tokens", "features", "depth", "dtype"),
    [
        (1, 8, 8, "bfloat16"),
        (5, 120, 1736, "bfloat16"),  # on the emulator's four SMs: three splits, whose rings wrap
        (32, 200, 328, "bfloat16"),  # two splits
        (33, 904, 264, "bfloat16"),  # three consumers, and two waves
        (200, 72, 200, "float16"),
        on_gpu(64, 6144, 4096, "bfloat16"),
        on_gpu(128, 4096, 12288, "float16"),
        on_gpu(97, 49160, 576, "bfloat16"),
        on_gpu(256, 24576, 1000, "bfloat16"),
    ],
)
def test_the_product(device, tokens, features, depth, dtype):
    x, weight, bias = arrays(tokens, features, depth, dtype)
    exact = x.astype(float) @ weight.astype(float).T
    size = np.abs(exact) + depth**0.5 / 8  # for float32's error, where the terms cancel
    assert_rounded(rk.linear(x, weight, device=device), exact, 1, size)
    with_bias = rk.linear(x, weight, bias, constant_weight=True, device=device)
    assert_rounded(with_bias, exact + bias.astype(float), 1, size + np.abs(bias.astype(float)))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
@pytest.mark.parametrize("features", [48, 720, on_gpu(24576)])
def test_a_gate_gives_the_bits_of_gated_activation(cuda, features, activation):
    rng = np.random.default_rng(0)  # small integers, whose sums are exact in any order
    x, weight, bias = (rng.integers(-2, 3, shape) / 4 for shape in ((7, 136), (features, 136), features))
    there = [rk.to_device(one, "bfloat16") for one in (x, weight, bias)]
    expected = rk.gated_activation(rk.linear(*there), activation=activation).numpy()
    assert np.array_equal(rk.linear(*there, activation=activation).numpy(), expected)
    on_cpu = rk.linear(*(one.numpy() for one in there), activation=activation, device="cpu")
    assert np.allclose(on_cpu.astype(float), expected.astype(float), rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("shape", [(24, 328), on_gpu((4096, 4096))])
def test_a_tokens_bits_depend_on_no_other_token_and_on_no_timing(cuda, shape):
    x, weight, _ = arrays(40, *shape)
    x[3:], weight = np.nan, rk.to_device(weight)
    results = [rk.linear(rk.to_device(x[:tokens]), weight).numpy()[:3].tobytes() for tokens in (3, 3, 40, 40)]
    assert len(set(results)) == 1


@pytest.mark.parametrize("shape", [(1, 8), (6151, 1032), on_gpu((7, 1 << 20))])
def test_the_next_weight_changes_nothing(device, shape):
    x, weight, _ = arrays(5, 24, 328)
    results = [rk.linear(x, weight, next_weight=one, device=device) for one in (None, np.full(shape, np.nan, x.dtype))]
    assert np.array_equal(*results)


@pytest.mark.parametrize("shape", [(6145, 1024), (6144, 4096), (151936, 4096), (7, 1 << 20)])
def test_the_rows_fetched_ahead_span_the_next_weight_and_stay_inside_it(shape):
    weight = Operand("", 0, layout_of(shape, (2 * shape[1], 1), np.dtype("f2"), 0), VALUES)
    ahead = _rows_ahead(weight).layout
    assert weight.layout.span[1] - 2 * ahead.strides[0] < ahead.span[1] <= weight.layout.span[1]
    assert 6 << 20 <= ahead.nbytes <= 12 << 20


@pytest.mark.parametrize("batch", [1, 2])
def test_strided_rows_and_what_lies_between_them(cuda, batch):
    x, weight, _ = arrays(6, 16, 72)
    wide_x, wide_weight, wide_out = (np.full(shape, np.nan, x.dtype) for shape in ((6, 96), (32, 80), (6, 32)))
    wide_x[:, 8:80], wide_weight[::2, :72] = x, weight
    wide_x, wide_weight, wide_out = map(rk.to_device, (wide_x, wide_weight, wide_out))
    views = [one.reshape(batch, 6 // batch, -1) for one in (wide_x, wide_out)]
    rk.linear(views[0][..., 8:80], wide_weight[::2, :72], out=views[1][..., 16:])
    assert np.array_equal(wide_out.numpy()[:, 16:], rk.linear(x, weight, device="cuda"))
    assert np.isnan(wide_out.numpy()[:, :16]).all()


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((257, 8), (8, 8), {}, "x holds 257 tokens"),
        ((1, 12), (8, 12), {}, "K a multiple of 8"),
        ((1, 8), (8, 16), {}, r"it should be \[N, 8\]"),
        ((1, 8), (12, 8), {}, "N a multiple of 8"),
        ((1, 8), (8, 8), {"activation": "silu"}, "N a multiple of 16"),
        ((1, 8), (16, 8), {"activation": "relu"}, "activation is 'relu'"),
        ((1, 8), (8, 8), {"bias": np.zeros(4, "f2")}, "one value for each row"),
        ((1, 8), (8, 8), {"next_weight": np.zeros((8, 4), "f2")}, "next_weight .* K a multiple of 8"),
        ((1, 8), (8, 8), {"next_weight": np.zeros((2, 8, 8), "f2")}, r"next_weight .* should be \[N, K\]"),
    ],
)
def test_bad_calls(x, weight, options, message):
    with pytest.raises(ValueError, match=message):
        rk.linear(np.zeros(x, "f2"), np.zeros(weight, "f2"), device="cpu", **options)


@pytest.mark.parametrize("index", [np.s_[:, :2], np.s_[::-1, 0], np.s_[0, :, ::2]])
def test_rows_that_a_tensor_map_cannot_describe(cuda, index):
    x = rk.empty((2, 3, 16), "bfloat16")[index]
    with pytest.raises(ValueError, match="x has strides"):
        rk.linear(x, rk.empty((8, x.shape[-1]), "bfloat16"))


def test_a_next_weight_with_uneven_rows_is_refused_by_its_own_strides(cuda):
    x = rk.empty((8, 8), "bfloat16")
    with pytest.raises(ValueError, match=r"next_weight has strides \(4100, 1\)"):
        rk.linear(x, x, next_weight=rk.empty((6144, 4100), "bfloat16")[:, :4096])


def test_out_may_not_be_x(cuda):
    x = rk.empty((2, 8), "bfloat16")
    with pytest.raises(ValueError, match="out overlaps x"):
        rk.linear(x, rk.empty((8, 8), "bfloat16"), out=x)
