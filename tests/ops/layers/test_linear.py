import functools
import importlib
import types

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.debug.nvidia.sass import disassemble
from rtkernels.dispatch.operation import Operand
from rtkernels.dispatch.run import plan_for
from rtkernels.ops.layers import linear_hopper, linear_portable
from rtkernels.ops.layers.base import VALUES
from rtkernels.ops.layers.linear_product import count_tiles, even_features
from rtkernels.runtime.device import Device, get_device
from rtkernels.runtime.launch import Launch
from rtkernels.runtime.layout import layout_of
from tests.ops.layers.cases import assert_rounded, normal, on_gpu


def skip_unless_hopper():
    if get_device().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")


def linear_on(request):
    if request.param == "cpu":
        return functools.partial(rk.linear, device="cpu")
    device = request.getfixturevalue("cuda")
    if request.param == "hopper":
        skip_unless_hopper()
    return functools.partial(rk.linear, backend=request.param, device=device)


@pytest.fixture(params=["hopper", "portable"])
def on_cuda(request):
    """`linear` with each backend."""
    return linear_on(request)


@pytest.fixture(params=["cpu", "hopper", "portable"])
def anywhere(request):
    """The reference too."""
    return linear_on(request)


@pytest.fixture
def replanned():
    """For a test that changes how plans are made. Calling it forgets those made so far."""
    plan_for.cache_clear()
    yield plan_for.cache_clear
    plan_for.cache_clear()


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
        (130, 328, 136, "bfloat16"),
        on_gpu(4097, 4104, 1032, "bfloat16"),
        on_gpu(70000, 72, 200, "float16"),
        on_gpu(64, 6144, 4096, "bfloat16"),
        on_gpu(128, 4096, 12288, "float16"),
        on_gpu(97, 49160, 576, "bfloat16"),
        on_gpu(256, 24576, 1000, "bfloat16"),
    ],
)
def test_the_product(anywhere, tokens, features, depth, dtype):
    x, weight, bias = arrays(tokens, features, depth, dtype)
    exact = x.astype(float) @ weight.astype(float).T
    size = np.abs(exact) + depth**0.5 / 8  # for float32's error, where the terms cancel
    assert_rounded(anywhere(x, weight), exact, 1, size)
    with_bias = anywhere(x, weight, bias, constant_weight=True)
    assert_rounded(with_bias, exact + bias.astype(float), 1, size + np.abs(bias.astype(float)))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
@pytest.mark.parametrize("features", [48, 720, on_gpu(24576)])
def test_a_gate_gives_the_bits_of_gated_activation(on_cuda, features, activation):
    rng = np.random.default_rng(0)  # small integers, whose sums are exact in any order
    x, weight, bias = (rng.integers(-2, 3, shape) / 4 for shape in ((7, 136), (features, 136), features))
    there = [rk.to_device(one, "bfloat16") for one in (x, weight, bias)]
    expected = rk.gated_activation(on_cuda(*there), activation=activation).numpy()
    assert np.array_equal(on_cuda(*there, activation=activation).numpy(), expected)
    on_cpu = rk.linear(*(one.numpy() for one in there), activation=activation, device="cpu")
    assert np.allclose(on_cpu.astype(float), expected.astype(float), rtol=0.02, atol=1e-4)


def apart(array, lengths):
    return np.split(array, np.cumsum(lengths)[:-1])


@pytest.mark.parametrize(
    ("tokens", "lengths", "depth", "activation"),
    [
        (3, (16,), 8, None),
        (5, (72, 8, 24), 1736, None),  # on the emulator's four SMs: three splits, whose rings wrap
        (32, (40, 160), 328, None),  # two splits
        (33, (520, 200, 184), 136, None),  # each array's last tile overhangs it
        (5, (40, 40), 1736, "silu"),
        (33, (440, 440), 136, "gelu"),
        on_gpu(64, (4096, 1024, 1024), 4096, None),
        on_gpu(256, (4096, 1024, 1024), 4096, None),
        on_gpu(128, (12288, 12288), 4096, "silu"),
        on_gpu(17, (576, 192, 192), 576, None),
        on_gpu(200, (1536, 1536), 576, "gelu_tanh"),
    ],
)
def test_separate_weights_give_the_bits_of_their_concatenation(anywhere, tokens, lengths, depth, activation):
    x, weight, bias = arrays(tokens, sum(lengths), depth)
    weights, options = apart(weight, lengths), {"activation": activation}
    assert np.array_equal(anywhere(x, weights, **options), anywhere(x, weight, **options))
    with_bias = anywhere(x, tuple(weights), tuple(apart(bias, lengths)), constant_weight=True, **options)
    assert np.array_equal(with_bias, anywhere(x, weight, bias, **options))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_each_weight_has_its_own_strides(on_cuda, activation):
    x, weight, _ = arrays(6, 48, 72)
    wide = np.full((48, 80), np.nan, x.dtype)
    wide[::2, :72] = weight[24:]
    weights = rk.to_device(weight[:24]), rk.to_device(wide)[::2, :72]
    result = on_cuda(rk.to_device(x), weights, activation=activation)
    assert np.array_equal(result.numpy(), on_cuda(x, weight, activation=activation))


@pytest.mark.parametrize(
    ("widths", "depth", "features", "blocks"),
    [((4096, 1024, 1024), 4096, 96, 130), ((576, 192, 192), 576, 32, 90), ((4288, 1024, 1024), 4096, 104, 124)],
)
def test_separate_weights_take_one_wave_of_an_h100(widths, depth, features, blocks):
    h100 = types.SimpleNamespace(sm_count=132, max_cluster_blocks=8)
    h100.sms_for_clusters = lambda size: Device.sms_for_clusters(h100, size)
    shares = linear_hopper.count_shares(sum(widths), depth, h100)
    assert even_features(widths, h100.sms_for_clusters(shares) // shares, 192) == features
    assert shares * count_tiles(widths, features) == blocks


def test_nested_lists_are_one_array():
    assert rk.linear([[1.0] * 8], [[2.0] * 8] * 8, [1.0] * 8, device="cpu").tolist() == [[17.0] * 8]


def telling_arrays(tokens, lengths, depth):
    """x, weights and biases whose results show the order of the sums: large terms cancel, and leave their roundings."""
    x, weight, bias = arrays(tokens, sum(lengths), depth)
    half = depth // 2
    x[:, :half:3] *= 4096
    x[:, : -half - 1 : -3], weight[:, : -half - 1 : -3] = x[:, :half:3], -weight[:, :half:3]
    return x, *([rk.to_device(one) for one in apart(whole, lengths)] for whole in (weight, bias))


def bits(array):
    return array.numpy().view("u2")


EDGES = (1, 16, 17, 32, 33, 64, 65, 128, 129)
"""Either side of each bucket, and of each width of a tile."""
MORE_EDGES = (*EDGES, 8, 9, 96, 192, 193, 256, 257, 384, 512, 513, 1024, 2048, 2049, 4096)


@pytest.mark.parametrize(
    ("counts", "most", "lengths", "depth", "activation"),
    [
        ((*EDGES, 256), 257, (24,), 328, None),  # on the emulator's four SMs: three shares
        (EDGES[::2], 140, (136, 24), 200, None),  # two
        (EDGES[::2], 140, (136, 136), 72, "silu"),  # one
        ((3, 130), 2200, (8, 8), 40, None),  # two bands of tokens
        on_gpu(MORE_EDGES, 4200, (4096,), 4096, None),
        on_gpu(MORE_EDGES, 4200, (4096, 1024, 1024), 4096, None),
        on_gpu(MORE_EDGES, 4200, (12288, 12288), 4096, "silu"),
        on_gpu(MORE_EDGES, 4200, (4096,), 12288, None),
        on_gpu(MORE_EDGES, 4200, (576, 192, 192), 576, None),
        on_gpu(MORE_EDGES, 4200, (3072,), 576, "gelu_tanh"),
    ],
)
def test_a_tokens_bits_are_the_same_among_any_others(on_cuda, counts, most, lengths, depth, activation):
    x, *weights = telling_arrays(most, lengths, depth)
    x[5::7] = np.nan
    x, rng = rk.to_device(x), np.random.default_rng(0)
    expected = bits(on_cuda(x, *weights, activation=activation))
    for count in counts:
        first = rng.integers(most - count + 1)
        result = on_cuda(x[first : first + count], *weights, activation=activation, constant_weight=count % 2)
        assert np.array_equal(bits(result), expected[first : first + count]), count


def test_those_arrays_tell_one_order_from_another(cuda):
    skip_unless_hopper()
    x, *weights = telling_arrays(8, (24,), 328)
    results = [bits(rk.linear(rk.to_device(x), *weights, backend=name)) for name in ("hopper", "portable")]
    assert np.mean(results[0] != results[1]) > 0.1


@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize(("lengths", "backend"), [((24,), "portable"), ((32,), "hopper"), ((16, 16), "hopper")])
def test_auto_goes_by_the_size_of_the_whole_weight(cuda, tokens, lengths, backend, monkeypatch, replanned):
    skip_unless_hopper()
    monkeypatch.setattr(importlib.import_module("rtkernels.ops.layers.linear"), "_SMALL_WEIGHT_BYTES", 2 * 32 * 328)
    x, *weights = telling_arrays(tokens, lengths, 328)
    assert np.array_equal(*(bits(rk.linear(rk.to_device(x), *weights, backend=name)) for name in ("auto", backend)))


@pytest.mark.parametrize(("lengths", "activation"), [((208, 8, 56), None), ((272,), "gelu"), ((136, 136), "silu")])
def test_every_tile_gives_the_same_bits(on_cuda, lengths, activation, monkeypatch, replanned):
    x, *weights = telling_arrays(129, lengths, 136)
    x = rk.to_device(x)
    if on_cuda.keywords["backend"] == "hopper":
        module, name, choices = linear_hopper, "_BATCH_COSTS", [{tile: 1} for tile in linear_hopper._BATCH_COSTS]
        monkeypatch.setattr(linear_hopper, "count_shares", lambda *_: 1)  # as the tallest tile takes no more
    else:
        module, name, choices = linear_portable, "SHAPES", [[shape] for shape in linear_portable.SHAPES]
    first = bits(on_cuda(x[:3], *weights, activation=activation))
    results = []
    for only in choices:
        monkeypatch.setattr(module, name, only), replanned()
        results.append(bits(on_cuda(x, *weights, activation=activation)))
    assert all(np.array_equal(result, results[0]) for result in results) and np.array_equal(results[0][:3], first)


@pytest.mark.parametrize(("rows", "shares"), [(128, 3), (208, 2), (256, 1)])
def test_pairs_of_blocks_share_weights_through_rings_that_wrap(cuda, rows, shares, monkeypatch, replanned):
    skip_unless_hopper()
    x, *weights = telling_arrays(260, (rows + 8,), 328)  # the last pair's second block has no tokens
    monkeypatch.setattr(linear_hopper, "count_shares", lambda *_: shares)
    results = []
    for ranks in (1, 2):
        monkeypatch.setattr(linear_hopper, "_BATCH_COSTS", {(rows, ranks): 1}), replanned()
        results.append(bits(rk.linear(rk.to_device(x), *weights, backend="hopper")))
    assert np.array_equal(*results)


@pytest.mark.parametrize(("tokens", "rows"), [(5, 128), (5, 208), (257, 128)])
def test_a_stream_that_holds_no_clusters_gets_the_same_bits(cuda, tokens, rows, monkeypatch, replanned):
    skip_unless_hopper()
    x, *weights = telling_arrays(tokens, (104,), 840)
    product = functools.partial(rk.linear, rk.to_device(x), *weights, backend="hopper")
    expected = bits(product(stream=rk.Stream()))
    monkeypatch.setattr(Launch, "cluster_fits", lambda *_: False)
    monkeypatch.setattr(linear_hopper, "_BATCH_COSTS", {(rows, 2): 1, (rows, 1): 9}), replanned()
    assert np.array_equal(bits(product(stream=rk.Stream())), expected)


def test_other_gpus_get_the_portable_kernel(cuda, monkeypatch, replanned):
    x, *weights = telling_arrays(5, (24,), 328)
    expected = bits(rk.linear(x := rk.to_device(x), *weights, backend="portable"))
    monkeypatch.setattr(importlib.import_module("rtkernels.ops.layers.linear"), "_SMALL_WEIGHT_BYTES", 0)
    monkeypatch.setattr(get_device(), "arch", "sm_80")
    assert np.array_equal(bits(rk.linear(x, *weights)), expected)
    with pytest.raises(ValueError, match="backend is 'hopper', which needs a Hopper GPU"):
        rk.linear(x, *weights, backend="hopper")


@pytest.mark.parametrize("key", linear_hopper.BATCH_VARIANTS, ids=str)
def test_the_batch_kernels_machine_code(key):
    binary = linear_hopper.BATCH_VARIANTS[key].kernel._program.binary("sm_90a")
    opcodes = [one.opcode for one in disassemble(binary.cubin).code]
    products, waits, moves = (
        sum(one.startswith(name) for one in opcodes) for name in ("HGMMA", "WARPGROUP.DEPBAR", "USETMAXREG")
    )
    assert products == 2 * waits  # the assembler may fall back to a wait after each
    assert moves == 2 and binary.resources.registers == 168  # with fewer to share out, the roles would wait for ever


@pytest.mark.parametrize(
    ("lengths", "depth"), [((1,), 8), ((6151,), 1032), ((4099, 1, 2051), 1032), on_gpu((7,), 1 << 20)]
)
def test_the_next_weight_changes_nothing(anywhere, lengths, depth):
    x, weight, _ = arrays(5, 24, 328)
    following = [np.full((length, depth), np.nan, x.dtype) for length in lengths]
    assert np.array_equal(*(anywhere(x, weight, next_weight=one) for one in (None, following)))


@pytest.mark.parametrize(
    ("lengths", "depth"),
    [((6145,), 1024), ((6144,), 4096), ((4096, 1024, 1024), 4096), ((151936,), 4096), ((7,), 1 << 20)],
)
@pytest.mark.parametrize("dtype", [np.dtype(one) for one in ("float16", "float8_e4m3fn", "int32")])
def test_the_rows_fetched_ahead_span_the_next_weight_and_stay_inside_it(lengths, depth, dtype):
    """The kernel counts in bytes, whatever the weight's type."""
    columns = 2 * depth // dtype.itemsize
    layouts = [layout_of((length, columns), (2 * columns, 1), dtype, 0) for length in lengths]
    fetched = [one.layout for one in linear_hopper._rows_ahead([Operand("", 0, one, VALUES) for one in layouts])]
    for weight, ahead in zip(layouts, fetched, strict=True):
        assert ahead.dtype.itemsize == 1 and weight.span[1] - ahead.strides[0] < ahead.span[1] <= weight.span[1]
    assert 6 << 20 <= sum(ahead.nbytes for ahead in fetched) <= 12 << 20


@pytest.mark.parametrize("batch", [1, 2])
def test_strided_rows_and_what_lies_between_them(on_cuda, batch):
    x, weight, _ = arrays(6, 16, 72)
    wide_x, wide_weight, wide_out = (np.full(shape, np.nan, x.dtype) for shape in ((6, 96), (32, 80), (6, 32)))
    wide_x[:, 8:80], wide_weight[::2, :72] = x, weight
    wide_x, wide_weight, wide_out = map(rk.to_device, (wide_x, wide_weight, wide_out))
    views = [one.reshape(batch, 6 // batch, -1) for one in (wide_x, wide_out)]
    on_cuda(views[0][..., 8:80], wide_weight[::2, :72], out=views[1][..., 16:])
    assert np.array_equal(wide_out.numpy()[:, 16:], on_cuda(x, weight))
    assert np.isnan(wide_out.numpy()[:, :16]).all()


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        (((1 << 24) + 1, 8), (8, 8), {}, "x holds 16777217 tokens"),
        ((1, 8), (8, 8), {"backend": "ampere"}, "backend is 'ampere'"),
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


SQUARE, ROW = np.zeros((8, 8), "f2"), np.zeros(8, "f2")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": ()}, ValueError, "weight holds 0 arrays"),
        ({"weight": [SQUARE] * 5}, ValueError, "weight holds 5 arrays"),
        ({"weight": (SQUARE, SQUARE.reshape(4, 16))}, ValueError, r"weight\[1\] has shape .* should be \[N, 8\]"),
        ({"weight": (SQUARE, SQUARE[:4], SQUARE[:4])}, ValueError, r"weight\[1\] .* N a multiple of 8"),
        ({"weight": (SQUARE, SQUARE, SQUARE.astype("bfloat16"))}, TypeError, r"weight\[2\] is bfloat16"),
        ({"weight": [SQUARE] * 3, "activation": "silu"}, ValueError, r"should be one, or \(gate, up\)"),
        ({"weight": (SQUARE, SQUARE.repeat(2, 0)), "activation": "silu"}, ValueError, "gate and up should be alike"),
        ({"bias": ROW.repeat(2)}, ValueError, "as many arrays as weight, 2, and holds 1"),
        ({"bias": (ROW, None)}, TypeError, r"bias\[1\] is None"),
        ({"bias": (ROW, ROW.repeat(2))}, ValueError, r"each row of weight\[1\]"),
        ({"bias": (ROW, ROW.astype("f4"))}, TypeError, r"bias\[1\] is float32"),
        ({"next_weight": (SQUARE, SQUARE.repeat(2, 1))}, ValueError, r"next_weight\[1\] .* should have one K"),
    ],
)
def test_arrays_that_do_not_go_together(change, error, message):
    with pytest.raises(error, match=message):
        rk.linear(SQUARE, **{"weight": (SQUARE, SQUARE), **change}, device="cpu")


@pytest.mark.parametrize("index", [np.s_[:, :2], np.s_[::-1, 0], np.s_[0, :, ::2]])
def test_rows_that_a_tensor_map_cannot_describe(cuda, index):
    x = rk.empty((2, 3, 16), "bfloat16")[index]
    with pytest.raises(ValueError, match="x has strides"):
        rk.linear(x, rk.empty((8, x.shape[-1]), "bfloat16"))


def test_a_next_weight_with_uneven_rows_is_refused_by_its_own_strides(cuda):
    x = rk.empty((8, 8), "bfloat16")
    with pytest.raises(ValueError, match=r"next_weight has strides \(4100, 1\)"):
        rk.linear(x, x, next_weight=rk.empty((6144, 4100), "bfloat16")[:, :4096])


def test_out_may_not_be_x_or_a_weight(cuda):
    x, gate, up = (rk.empty((8, 8), "bfloat16") for _ in range(3))
    for out in (x, gate, up):
        with pytest.raises(ValueError, match="out overlaps x or weight"):
            rk.linear(x, (gate, up), activation="silu", out=out)
