"""When a dropped array's memory is reused, and when it goes back to the driver."""

import gc
import time
import weakref

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime import pool
from rtkernels.runtime.device import get_device
from rtkernels.runtime.driver import call, cu
from rtkernels.runtime.memory import allocate, release_memory
from tests.emulator.driver import Driver
from tests.support import KERNELS, stall

MIB = 1 << 20


@pytest.fixture(autouse=True)
def nothing_held(cuda):
    stall(rk.Stream(), ms=0)  # loading a kernel may wait for the GPU, which would hide a missing order
    gc.collect()
    release_memory(cuda)


@pytest.fixture(params=["pools", "no pools"])
def any_gpu(request, monkeypatch):
    """A vGPU may have no memory pools."""
    device = get_device()
    if request.param == "no pools":

        def cuMemPoolCreate(properties):
            return cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None

        monkeypatch.setattr(cu, "cuMemPoolCreate", cuMemPoolCreate)
        monkeypatch.setattr(cu, "cuMemAllocFromPoolAsync", None)
        monkeypatch.setitem(pool.pools, device, pool.Pool(device))
    yield
    gc.collect()
    release_memory()


def held_mib():
    """By the pool. On a GPU, the free memory would count other processes too."""
    if driver := Driver.installed:
        return (driver.total_bytes - call(cu.cuMemGetInfo)[0]) / MIB
    attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    return int(call(cu.cuMemPoolGetAttribute, pool.pools[get_device()]._raw, attribute)) / MIB


def reuse_what_is_free():
    """Sweeps, with no wait for the GPU, and overwrites whatever the pool will hand out again."""
    rk.empty(pool._SWEEP_BYTES + 1, np.uint8)
    return [rk.empty(4).fill(-1) for _ in range(16)]


class Borrowed:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


@pytest.mark.parametrize("pieces", [1, 20])
@pytest.mark.parametrize("then", ["nothing, as the work had ended", "our wait", "no call of ours"])
def test_dropped_memory_is_back_once_its_work_has_ended(pieces, then):
    before, stream = held_mib(), rk.Stream()
    arrays = [rk.empty(400 * MIB // pieces, np.uint8) for _ in range(pieces)]
    stall(stream, ms=100)
    for array in arrays:
        array[:4].fill(0, stream)
    if then.startswith("nothing"):
        stream.synchronize()
    assert held_mib() > before + 350
    del arrays, array
    if then == "our wait":
        stream.synchronize()
    deadline = time.monotonic() + (0.1 if then != "no call of ours" else 2)
    while held_mib() > before + 256 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held_mib() <= before + 256


def test_release_memory_waits_and_keeps_nothing():
    before, stream = held_mib(), rk.Stream()
    array = rk.empty(100 * MIB, np.uint8)
    stall(stream)
    array[:4].fill(0, stream)
    del array
    release_memory()
    assert stream.query() and held_mib() <= before


@pytest.mark.gpu
def test_large_results_reuse_one_block_while_the_host_runs_ahead():
    stream, device = rk.Stream(), get_device()
    before = held_mib()
    stall(stream, ms=100)
    for _ in range(6):
        allocate(device, 40 * MIB, stream)
    stream.synchronize()
    assert held_mib() <= before + 130


def test_an_allocation_that_does_not_fit_waits_for_dropped_arrays(monkeypatch):
    if not Driver.installed:
        pytest.skip("it would fill a GPU that other tests share")
    monkeypatch.setattr(Driver.installed, "total_bytes", int((held_mib() + 30) * MIB))
    stream = rk.Stream()
    stall(stream)
    rk.empty(20 * MIB, np.uint8)[:4].fill(0, stream)
    assert rk.empty(20 * MIB, np.uint8)[:4].fill(3).numpy().tolist() == [3] * 4


@pytest.mark.parametrize("streams", [1, 2, 40])
def test_memory_is_not_reused_while_our_work_reads_it(streams, any_gpu):
    source, target, late = rk.empty(4).fill(7), rk.empty(4).fill(0), rk.Stream()
    stall(late, ms=200)
    target.copy_from(source, late)
    for _ in range(streams - 1):
        rk.empty(4).copy_from(source, rk.Stream())
    del source
    _ = reuse_what_is_free()
    assert target.numpy().tolist() == [7] * 4


@pytest.mark.parametrize("how", ["record_stream", "__dlpack__"])
@pytest.mark.parametrize("as_handle", [False, True])
def test_memory_is_not_reused_while_a_consumer_reads_it(how, as_handle, any_gpu):
    source, target = rk.empty(4).fill(7), rk.empty(4).fill(0)
    consumer = call(cu.cuStreamCreate, 1) if as_handle else rk.Stream()
    getattr(source, how)(stream=int(consumer))
    stall(consumer, ms=200)
    call(cu.cuMemcpyDtoDAsync, target.ptr, source.ptr, 16, int(consumer))  # which we don't see
    copied = rk.Event().record(consumer)
    if as_handle:
        call(cu.cuStreamDestroy, consumer)
    del source
    _ = reuse_what_is_free()
    copied.synchronize()
    assert target.numpy().tolist() == [7] * 4


def test_a_borrowed_array_is_held_until_our_work_ends_and_no_longer(any_gpu):
    theirs, target, stream = Borrowed(rk.empty(4).fill(7)), rk.empty(4), rk.Stream()
    alive = weakref.ref(theirs)
    stall(stream, ms=200)
    target.copy_from(rk.DeviceArray(theirs), stream)
    del theirs
    rk.empty(1)
    assert alive() is not None
    stream.synchronize()
    release_memory()
    assert alive() is None and target.numpy().tolist() == [7] * 4


def test_an_array_that_outlives_many_streams_does_not_keep_them():
    array, streams = rk.empty(4), weakref.WeakSet()
    for value in range(100):
        streams.add(stream := rk.Stream())
        array.fill(value, stream)
        stream.synchronize()
    assert len(streams) <= 20 and len(array._buffer.streams) <= 40 and array.numpy()[0] == 99


def test_a_prepared_launch_is_noted_again_once_its_stream_was_forgotten():
    source, target, stream = rk.empty(4).fill(1), rk.empty(4), rk.Stream()
    launch = rk.Kernel(KERNELS / "portable.cuh", "scale<float>").prepare(1, 4, source, target, 2.0, 4)
    launch(stream)
    for _ in range(60):
        stream.synchronize()
        target.fill(0, rk.Stream()).numpy()
    stall(stream)
    launch(stream)
    assert target.numpy().tolist() == [2] * 4


def test_operations_and_graphs_work_on_any_gpu(any_gpu):
    logits = rk.to_device(np.eye(4, 100, dtype=np.float32))
    with rk.capture() as graph:
        tokens = rk.sample_tokens(logits)
    graph.replay()
    assert tokens.numpy().tolist() == rk.sample_tokens(logits).numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("streams", [1, 20])
def test_an_array_may_die_in_one_garbage_cycle_with_all_that_its_release_needs(streams):
    """Each finalizer of a cycle runs, although the array's brings the others' objects back to life."""
    stream = rk.Stream()
    rk.empty(4).fill(0, stream)
    release_memory()  # which gives the stream a helper
    cycle = [rk.empty(4).fill(7, stream)]
    cycle.append(cycle)
    for _ in range(streams - 1):  # enough of them give way to stand-ins
        cycle[0].fill(7, rk.Stream())
    del stream, cycle
    gc.collect()
    release_memory()
    assert rk.empty(4).fill(1).numpy().sum() == 4
