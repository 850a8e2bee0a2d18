import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.device import get_device
from rtkernels.runtime.driver import call, cu
from tests.support import DRAFTS, KERNELS, python


def test_importing_starts_no_cuda_writes_no_file_and_imports_no_framework(tmp_path):
    code = """
import sys, rtkernels, rtkernels.cli
maps = open("/proc/self/maps").read()
print([name for name in ("libcuda.so", "libnvrtc") if name in maps], {"torch", "cupy", "jax"} & set(sys.modules))
"""
    result = python("-c", code, cwd=tmp_path, HOME=tmp_path, RTKERNELS_CACHE_DIR=tmp_path / "cache")
    assert result.stdout == "[] set()\n" and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("value", "printed"), [("0", "False"), ("on", "True"), ("maybe", "RTKERNELS_PDL is 'maybe'")])
def test_the_pdl_setting(value, printed):
    result = python("-c", "import rtkernels; print(rtkernels.set_pdl(True))", RTKERNELS_PDL=value)
    assert printed in result.stdout + result.stderr


def test_objects_that_outlive_our_modules_end_quietly(cuda, tmp_path):
    """At exit Python empties the modules that something still holds, as JAX does, and may take ours first."""
    code = f"""
import ctypes, pathlib, sys, pytest, rtkernels as rk
from tests.conftest import Driver, why_not
if why_not():
    Driver(pathlib.Path({str(tmp_path)!r})).install(pytest.MonkeyPatch())
from rtkernels.runtime import device, memory
stream = rk.Stream()
objects = [rk.to_device([1], "int32"), rk.Event().record(stream), memory.Pinned(device.get_device(), 1)]
if not why_not():
    with rk.capture() as captured:
        objects[0].fill(2)
for module in list(sys.modules.values()):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
"""
    result = python("-c", code)
    assert (result.stderr, result.returncode) == ("", 0)


@pytest.mark.gpu
def test_a_forked_child_is_told_to_spawn():
    code = """
import os, rtkernels as rk
calls = [lambda: rk.build_tree([[0.0]], [[1]], 1), lambda: rk.empty(1), rk.Stream, rk.empty(1).numpy]
for call in calls:
    call()
if os.fork() == 0:
    for call in calls:
        try:
            call()
        except rk.ForkError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(calls[0]().tokens)
"""
    result = python("-c", code)
    assert result.stdout.count('get_context("spawn")') == 4 and result.stdout.endswith("[0 1]\n"), result.stderr


@pytest.mark.gpu
def test_a_fault_is_a_typed_error_and_the_process_exits_cleanly():
    code = f"""
import ctypes, rtkernels as rk
out = rk.empty(1)
rk.Kernel({str(KERNELS / "portable.cuh")!r}, "scale<float>").launch(1, 1, ctypes.c_void_p(16), out, 1, 1)
try:
    out.numpy()
except rk.CudaError as error:
    print(error.status)
"""
    result = python("-c", code)
    assert (result.stdout, result.stderr, result.returncode) == ("CUDA_ERROR_ILLEGAL_ADDRESS\n", "", 0)


@pytest.mark.gpu
def test_another_current_context_is_put_back():
    device = get_device()
    other = call(cu.cuCtxCreate, None, 0, device.handle)
    try:
        tree = rk.build_tree(rk.to_device(DRAFTS["log_probs"]), rk.to_device(DRAFTS["token_ids"]), 20).numpy()
        assert call(cu.cuCtxGetCurrent) == other
    finally:
        call(cu.cuCtxDestroy, other)
    np.testing.assert_array_equal(tree.parents, DRAFTS["parents"][:, :21])


@pytest.mark.gpu
def test_a_second_gpu():
    get_device()
    if call(cu.cuDeviceGetCount) < 2:
        pytest.skip("there is only one GPU")
    log_probs, token_ids = (rk.to_device(DRAFTS[name], device="cuda:1") for name in ("log_probs", "token_ids"))
    tree = rk.build_tree(log_probs, token_ids, 20)
    assert tree.parents.device == "cuda:1"
    np.testing.assert_array_equal(tree.parents.numpy(), DRAFTS["parents"][:, :21])
    with pytest.raises(ValueError, match="one GPU"):
        rk.build_tree(log_probs, rk.to_device(DRAFTS["token_ids"], device="cuda:0"), 20)
