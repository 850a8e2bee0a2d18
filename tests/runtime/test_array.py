import gc
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime import cleanup, readback
from tests.support import permuted

pytestmark = pytest.mark.usefixtures("cuda")
HOST = np.arange(120, dtype=np.int32).reshape(4, 5, 6)


@pytest.mark.parametrize(
    "dtype", [bool, "uint8", "int64", "float16", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize(
    "host", [HOST, HOST.T, HOST[0, 0, 1], HOST[:0]], ids=["dense", "transposed", "scalar", "empty"]
)
def test_round_trip(host, dtype):
    host = np.asarray(host).astype(dtype)
    for array in (rk.to_device(host), rk.to_device(host, stream=rk.Stream())):
        assert array.shape == host.shape and array.dtype.name == host.dtype.name and array.nbytes == host.nbytes
        np.testing.assert_array_equal(np.asarray(array), host)


@pytest.mark.parametrize(
    "index", [1, -1, np.s_[1:, ::2], np.s_[..., 3], np.s_[::-1, None, 2, 5:1:-2], np.s_[9:], (1, 2, 3)]
)
def test_views_index_as_numpy_does(index):
    np.testing.assert_array_equal(rk.to_device(HOST)[index].numpy(), HOST[index], strict=True)


def test_views_share_memory():
    array = rk.to_device(HOST)
    array.reshape(-1, 30)[1].view(np.uint8).fill(255)
    array[2].copy_from(array[0], stream=rk.Stream())
    array[3, 0].copy_from([9] * 6)
    expected = HOST.copy()
    expected[1], expected[2], expected[3, 0] = -1, HOST[0], 9
    np.testing.assert_array_equal(array.numpy(), expected)


@pytest.mark.parametrize(("dtype", "value"), [("int8", -3), ("bfloat16", 1.5), ("float32", np.inf), ("int64", -1)])
def test_fill(dtype, value):
    assert rk.empty(7, dtype).fill(value).numpy().tolist() == [value] * 7


def test_wrong_uses_are_named():
    array = rk.to_device(HOST)
    for wrong, error, message in [
        (lambda: array[4], IndexError, "out of range"),
        (lambda: array[0, 0, 0, 0], IndexError, "4 indices"),
        (lambda: array[[0, 1]], TypeError, "list"),
        (lambda: array[:, 0].fill(0), ValueError, "contiguous"),
        (lambda: array.reshape(7), ValueError, "reshape"),
        (lambda: array.copy_from(HOST[1:]), ValueError, r"shape \[3, 5, 6\]"),
        (lambda: array.copy_from(HOST * 0.5), TypeError, "float64"),
        (lambda: array.copy_from(HOST + np.int64(2**40)), ValueError, "don't fit int32"),
        (lambda: rk.empty(2, "int64").fill(5), ValueError, "copy_from"),
        (lambda: array.fill(1.5), TypeError, "float64"),
        (lambda: bool(array), TypeError, "truth"),
        (lambda: rk.empty(-1), ValueError, "negative"),
        (lambda: rk.empty(1, device="cuda:99"), ValueError, "cuda:99"),
        (lambda: rk.to_device(["a"]), TypeError, "dtype"),
        (lambda: rk.to_device(array), TypeError, "already"),
        (lambda: rk.DeviceArray(HOST), TypeError, "to_device"),
    ]:
        with pytest.raises(error, match=message):
            wrong()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("protocol", [OnlyDLPack, OnlyInterface])
def test_either_protocol_alone_will_do(protocol):
    view = rk.to_device(HOST)[1:, ::2]
    again = rk.DeviceArray(protocol(view))
    assert (again.ptr, again.strides) == (view.ptr, view.strides)
    np.testing.assert_array_equal(again.numpy(), HOST[1:, ::2], strict=True)
    tree = rk.tree_from_parents(protocol(rk.to_device([4, 5, 6])), protocol(rk.to_device([-1, 0, 1])))
    assert tree.numpy().depths.tolist() == [0, 1, 2]


def test_a_capsule_keeps_the_array_alive_and_no_longer():
    array = rk.empty(4)
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is not None
    del capsule
    assert alive() is None


@pytest.mark.gpu
def test_running_out_of_memory_is_an_error_that_passes():
    with pytest.raises(rk.OutOfMemoryError, match="are free"):
        rk.empty(2**42, np.uint8)
    assert rk.to_device([1]).numpy() == 1


@pytest.mark.gpu
def test_dropped_arrays_give_their_memory_back():
    addresses = set()
    with rk.Stream() as stream:
        for _ in range(300):
            addresses.add(rk.empty(1 << 24, np.uint8).fill(0).ptr)
            stream.synchronize()
    assert len(addresses) < 10


def test_a_stream_and_its_array_may_die_in_one_garbage_cycle():
    for _ in range(5):
        stream = rk.Stream()
        cycle = [stream, rk.empty(4).fill(0, stream)]
        cycle.append(cycle)
        del stream, cycle
        gc.collect()
        assert rk.empty(4).fill(1).numpy().sum() == 4


def test_a_serving_loop_leaves_nothing_to_release():
    array = rk.empty(4)
    with rk.capture() as graph:
        array.fill(1)
    for _ in range(50):
        graph.replay()
        array.numpy(), array.__dlpack__()
    assert len(cleanup._queue) < 10


def test_any_view_reads_back_as_numpy_has_it(monkeypatch):
    rng = np.random.default_rng(0)
    host = rng.integers(0, 1 << 15, (6, 7, 8, 9), np.int16)
    array = rk.to_device(host)
    for _ in range(200):  # costs that make every way of copying the best one now and then
        monkeypatch.setattr(readback, "_GAP_BYTES", int(rng.choice([0, 1000])))
        monkeypatch.setattr(readback, "_CALL_COST", int(rng.choice([0, 10, 1000])))
        monkeypatch.setattr(readback, "_ROW_COST", int(rng.choice([0, 10])))
        monkeypatch.setattr(readback, "_MAX_PITCH", int(rng.choice([100, 1 << 30])))
        index = tuple(slice(rng.choice([None, 1, 5]), None, rng.choice([1, 1, 2, 5, -1, -3])) for _ in range(4))
        axes = rng.permutation(4)
        np.testing.assert_array_equal(permuted(array[index], *axes).numpy(), host[index].transpose(axes), strict=True)


@pytest.mark.parametrize("strides", [(0, 1), (30, 0), (1, 1), (2, 3)], ids=str)
def test_views_that_repeat_elements_read_back(strides):
    array = rk.to_device(HOST)._view(0, (4, 5), strides, HOST.dtype)
    expected = np.lib.stride_tricks.as_strided(HOST, (4, 5), [4 * stride for stride in strides])
    np.testing.assert_array_equal(array.numpy(), expected)


@pytest.mark.parametrize("index", [np.s_[:, 3, 1], np.s_[::-7, ::9, :, 5], np.s_[:, 0, 0, 0]], ids=str)
def test_reading_a_thin_view_costs_what_it_holds(index):
    cache = rk.empty((512, 64, 4, 128), np.int16).fill(3)
    tracemalloc.start()
    values = cache[index].numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (values == 3).all() and peak < 2 << 20 < cache.nbytes / 8


def test_a_null_pointer_is_refused():
    class Hollow:
        __cuda_array_interface__ = {"shape": (4,), "typestr": "<f4", "data": (0, False), "version": 3}

    with pytest.raises(TypeError, match=r"the Hollow of float32 \[4\] has no memory"):
        rk.sample_tokens(Hollow())
