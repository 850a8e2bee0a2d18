"""The logits operations behind a late producer, and inside PyTorch's graph capture."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime.submit import submit
from tests.ops.logits_cases import DTYPES, host, normal
from tests.support import late_copy, torch_capture

pytestmark = pytest.mark.gpu

# Each takes logits, temperature, seeds, positions, and returns a tuple of arrays that is also good for out=.
CALLS = {
    "small k": lambda x, t, *_, **where: rk.topk_log_probs(x, 8, temperature=t, **where),
    "large k": lambda x, t, *_, **where: rk.topk_log_probs(x, 1000, temperature=t, **where),
    "tree": lambda x, t, *_, **where: fields(rk.build_tree_from_logits(x, 64, temperature=t, **where)),
    "argmax": lambda x, *_, **where: (rk.sample_tokens(x, **where),),
    "sample": lambda x, t, s, p, **where: (rk.sample_tokens(x, temperature=t, seeds=s, positions=p, **where),),
    "filters": lambda x, t, s, p, **where: (
        rk.sample_tokens(x, temperature=t, seeds=s, positions=p, top_k=s, top_p=t, min_p=1e-4, **where),
    ),
    "log-probs": lambda x, t, _, p, **where: (rk.token_log_probs(x, p, temperature=t, **where),),
}


def fields(tree):
    return tuple(getattr(tree, name) for name in tree.__slots__[:-1])


def inputs(dtype):
    rng = np.random.default_rng(0)
    integers = [rng.integers(1, 9001, shape, np.int32) for shape in (2, (2, 3))]
    return [normal(rng, (2, 3, 9001), dtype), np.float32([0.7, 2]), *integers]


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert host(got).tobytes() == host(wanted).tobytes()


@pytest.mark.gpu(capability=(9, 0))
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CALLS)
def test_every_kernel_waits_for_inputs_that_arrive_late(name, dtype, monkeypatch):
    """Before each launch of a call, the inputs and the workspace are wiped, and then put back by a late producer."""
    call, arrays = CALLS[name], inputs(dtype)
    words = [array.ravel().view(np.int32) for array in arrays]
    start = 1 << 16  # of the inputs, after the workspace
    memory = rk.to_device(np.concatenate([np.zeros(start, np.int32), *words]))
    saved, views = rk.empty(memory.shape, np.int32), []
    workspace = rk.Workspace(memory[:start])
    for array, its_words in zip(arrays, words, strict=True):
        views.append(memory[start : start + its_words.size].view(array.dtype).reshape(array.shape))
        start += its_words.size
    expected = [host(array) for array in call(*views)]

    def submit_late(*launch):
        saved.copy_from(memory)
        memory.fill(0)
        late_copy(saved, memory, ms=5)
        submit(*launch)
        launches.append(launch)

    launches = []
    monkeypatch.setattr("rtkernels.dispatch.plan.submit", submit_late)
    with rk.Stream():
        for _ in range(2):  # the first round loads the producer
            actual = call(*views, workspace=workspace)
    assert launches
    assert_same_bits(actual, expected)


@pytest.mark.gpu(capability=(9, 0))
def test_the_penalties_wait_for_a_text_that_arrives_late():
    logits, text = normal(np.random.default_rng(0), (2, 9001)), np.arange(1, 9001, 7, dtype=np.int32)
    tree = rk.tree_from_parents(rk.to_device([3, 4]), rk.to_device([-1, 0]))
    saved, late = rk.to_device(text), rk.empty(text.shape, np.int32)
    with rk.Stream():
        for _ in range(2):  # the first round loads the kernels
            there = rk.to_device(logits)
            late.fill(0)
            late_copy(saved, late, ms=5)
            rk.penalize_logits(there, tree, late, len(text), repetition_penalty=2)
    rk.penalize_logits(logits, tree.numpy(), text, len(text), repetition_penalty=2, device="cpu")
    assert_same_bits([there], [logits])


@pytest.mark.parametrize("name", CALLS)
def test_capture_under_torch(name):
    torch = pytest.importorskip("torch")
    call, workspace = CALLS[name], rk.Workspace()
    real = [torch.from_dlpack(rk.to_device(array)) for array in inputs("bfloat16")]
    tensors = [torch.zeros_like(tensor) for tensor in real]
    out = call(*tensors, workspace=workspace)
    graph = torch.cuda.CUDAGraph()
    with torch_capture(torch, graph):
        if workspace.nbytes:
            with pytest.raises(ValueError, match="needs workspace="):
                call(*tensors, out=out)
        call(tensors[0] * 1, *tensors[1:], out=out, workspace=workspace)
    for tensor, values in zip(tensors, real, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    assert_same_bits(out, call(*real))
