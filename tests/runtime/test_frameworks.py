"""PyTorch, CuPy and JAX arrays. Each is skipped where its library is missing."""

import gc

import numpy as np
import pytest

import rtkernels as rk
from tests.support import DRAFTS, KERNELS, assert_same, late_copy, torch_capture

pytestmark = pytest.mark.gpu
LOG_PROBS, TOKEN_IDS = DRAFTS["log_probs"][6:10], DRAFTS["token_ids"][6:10]
EXPECTED = rk.build_tree(LOG_PROBS, TOKEN_IDS, 64, device="cpu")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    late_copy(rk.empty(1), rk.empty(1), ms=0)
    return torch


@pytest.fixture(params=["torch", "cupy", "jax"])
def library(request):
    """Functions to upload, to take a DeviceArray, and to download."""
    if request.param == "torch":
        torch = request.getfixturevalue("torch")
        return lambda host: torch.tensor(host).cuda(), torch.from_dlpack, lambda array: array.cpu().numpy()
    if request.param == "cupy":
        cupy = pytest.importorskip("cupy")
        return cupy.asarray, cupy.from_dlpack, cupy.asnumpy
    jnp = pytest.importorskip("jax.numpy")
    return jnp.asarray, jnp.from_dlpack, np.asarray


def test_arrays_go_in_and_come_out_after_their_writer(library):
    upload, take, download = library
    assert_same(rk.build_tree(upload(LOG_PROBS), upload(TOKEN_IDS), 64), EXPECTED)
    log_probs, token_ids, real = rk.empty(LOG_PROBS.shape).fill(0), upload(TOKEN_IDS), rk.to_device(LOG_PROBS)
    with rk.Stream():
        late_copy(real, log_probs, ms=100)
        tree = rk.build_tree(log_probs, token_ids, 64)
    np.testing.assert_array_equal(download(take(tree.tokens)), EXPECTED.tokens)
    np.testing.assert_array_equal(download(take(tree.mask)), EXPECTED.mask)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_the_array_interface_is_ordered_too(torch, name):
    library = pytest.importorskip(name)
    source, target = rk.to_device([7]), rk.to_device([0])
    late_copy(source, target, rk.Stream(), ms=100)
    seen = library.asarray(target) if name == "cupy" else torch.as_tensor(target, device="cuda")
    assert int(seen[0]) == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16", "bool"])
def test_narrow_types_cross_both_ways(torch, dtype):
    tensor = torch.from_dlpack(rk.to_device([0.0, 1.0], dtype))
    assert tensor.dtype == getattr(torch, dtype) and tensor.float().tolist() == [0, 1]
    assert rk.DeviceArray(tensor).numpy().dtype == dtype


def test_torch_slices_int64_and_torch_out(torch):
    log_probs = torch.tensor(DRAFTS["log_probs"], device="cuda", requires_grad=True)[6:10, :, :64]
    token_ids = torch.tensor(DRAFTS["token_ids"], device="cuda").long()[6:10, :, :64]
    fields = {
        name: torch.full(getattr(EXPECTED, name).shape, 9, device="cuda").to(
            torch.float32 if name == "scores" else torch.int32
        )
        for name in EXPECTED.__slots__[:-1]
    }
    assert_same(rk.build_tree(log_probs, token_ids, 64, out=rk.Tree(**fields)), EXPECTED)
    assert_same(rk.build_tree(log_probs.cpu(), token_ids.cpu(), 64), EXPECTED)
    with pytest.raises(TypeError, match="token_ids is on the host"):
        rk.build_tree(log_probs, token_ids.cpu(), 64)


@pytest.mark.parametrize("name", ["torch", "cupy"])
@pytest.mark.parametrize("our_stream", [False, True])
def test_work_follows_the_frameworks_current_stream(torch, name, our_stream):
    library = pytest.importorskip(name)
    upload = library.asarray if name == "cupy" else lambda host: torch.tensor(host).cuda()
    real, log_probs, token_ids = map(upload, (LOG_PROBS, LOG_PROBS * 0, TOKEN_IDS))
    torch.cuda.synchronize()
    side = library.cuda.Stream(non_blocking=True) if name == "cupy" else torch.cuda.Stream()
    with side if name == "cupy" else torch.cuda.stream(side):
        late_copy(real, log_probs, side, ms=100)
        tree = rk.build_tree(log_probs, token_ids, 64, stream=rk.Stream() if our_stream else None)
    assert_same(tree, EXPECTED)


def test_calls_on_our_results_stay_on_the_frameworks_stream(torch):
    real, log_probs, token_ids = (torch.tensor(host).cuda() for host in (LOG_PROBS, LOG_PROBS * 0, TOKEN_IDS))
    tree = rk.build_tree(log_probs, token_ids, 64)
    chain = rk.tree_from_parents(tree.tokens, tree.parents)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late_copy(real, log_probs, ms=100)
        rk.build_tree(log_probs, token_ids, 64, out=tree)
        rk.tree_from_parents(tree.tokens, tree.parents, out=chain)
    np.testing.assert_array_equal(chain.parents.numpy(), EXPECTED.parents)


def test_a_tensor_dropped_while_our_stream_reads_it_is_not_reused(torch):
    source, target = torch.full((1000,), 7, device="cuda"), rk.empty(1000, np.int64)
    late_copy(source, target, rk.Stream(), ms=100)
    del source
    _ = [torch.zeros(1000, dtype=torch.int64, device="cuda") for _ in range(8)]
    assert (target.numpy() == 7).all()


def test_capture_under_torch(torch):
    log_probs, token_ids = torch.zeros(LOG_PROBS.shape, device="cuda"), torch.tensor(TOKEN_IDS).cuda()
    tree, accepted = rk.Tree.empty(4, 64), rk.Accepted.empty(4, 15)
    garbage = [rk.empty(9).fill(0, torch.cuda.current_stream()), rk.Stream()]
    graph = torch.cuda.CUDAGraph()
    with torch_capture(torch, graph):
        del garbage
        gc.collect()
        with pytest.raises(ValueError, match="needs out="):
            rk.build_tree(log_probs, token_ids, 64)
        rk.build_tree(log_probs * 1, token_ids, 64, out=tree)
        rk.accept_tree(tree, torch.from_dlpack(tree.tokens) + 0, out=accepted)
    log_probs.copy_(torch.tensor(LOG_PROBS))
    graph.replay()
    torch.cuda.synchronize()
    assert_same(tree, EXPECTED)
    assert_same(accepted, rk.accept_tree(EXPECTED, EXPECTED.tokens, device="cpu"))


def test_our_capture_keeps_tensors_and_follows_their_stream(torch):
    log_probs, real = torch.zeros(LOG_PROBS.shape, device="cuda"), torch.tensor(LOG_PROBS).cuda()
    token_ids = torch.tensor(TOKEN_IDS).cuda()
    with rk.capture() as graph:
        tree = rk.build_tree(log_probs, token_ids, 64)
    del token_ids
    _ = [torch.zeros(TOKEN_IDS.shape, device="cuda") for _ in range(8)]
    late_copy(real, log_probs, ms=100)
    graph.replay()
    assert_same(tree, EXPECTED)


def test_jax_arrays_are_never_written():
    values = pytest.importorskip("jax.numpy").zeros(4)
    with pytest.raises(ValueError, match="read-only"):
        rk.Kernel(KERNELS / "portable.cuh", "scale<float>").launch(1, 4, values, values, 2, 4)
    out = rk.Tree.empty(None, 3)
    out.scores = values
    with pytest.raises(ValueError, match=r"out\.scores is read-only"):
        rk.tree_from_parents(rk.to_device([1, 2, 3, 4]), rk.to_device([-1, 0, 0, 0]), out=out)
