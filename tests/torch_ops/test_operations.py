"""Each operation as a custom op."""

import copy

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.dispatch.convert import as_array
from rtkernels.dispatch.operation import operations
from tests.support import python

torch = pytest.importorskip("torch")

from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import rtkernels.torch as rkt
from tests.torch_ops.samples import samples

NAMES = [name for name, _, _ in samples("cpu")]
each_sample = pytest.mark.parametrize("index", range(len(NAMES)), ids=NAMES)


def tensors(*values):
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def find(package, name):
    return getattr(package.formats if name in rk.formats.__all__ else package, name)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "rtkernels":
            self.call = op, args
        return op(*args, **(kwargs or {}))


def test_every_operation_has_a_sample():
    assert set(NAMES) == operations.keys() <= {*rkt.__all__, *rkt.formats.__all__}


@each_sample
def test_results_and_mutations_are_the_cores(where, index):
    name, args, kwargs = samples(where)[index]
    core = find(rk, name)
    core_args, core_kwargs = copy.deepcopy((args, kwargs))
    wanted = core(*core_args, **core_kwargs, device=where)
    got = find(rkt, name)(*args, **kwargs)

    assert type(got) is type(wanted) or isinstance(got, torch.Tensor)
    for tensor, array in zip(
        *map(pytree.tree_leaves, ([got, *tensors(args, kwargs)], [wanted, *tensors(core_args, core_kwargs)])),
        strict=True,
    ):
        if tensor is not None:
            array = as_array("", array.cpu()) if isinstance(array, torch.Tensor) else np.asarray(array)
            assert tensor.device.type == where and tensor.shape == array.shape
            assert as_array("", tensor.cpu()).tobytes() == array.tobytes()


@each_sample
def test_opcheck(where, index):
    name, args, kwargs = samples(where)[index]
    with Recorder() as recorder:
        find(rkt, name)(*args, **kwargs)
    assert recorder.call[0].name() == f"rtkernels::{name}"
    has_fp8 = any(getattr(one, "dtype", None) == torch.float8_e4m3fn for one in recorder.call[1])
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(*recorder.call, test_utils=checks + ["test_schema"] * (not has_fp8))  # it can't compare fp8


@each_sample
def test_one_trace_serves_every_batch(where, index):
    graphs, function = [], find(rkt, NAMES[index])

    def call(args, kwargs):
        return function(*args, **kwargs)

    compiled = torch.compile(call, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for batch in (3, 7, 9):  # the second makes torch take the batch as dynamic
        _, args, kwargs = samples(where, batch)[index]
        same = copy.deepcopy((args, kwargs))
        got, wanted = tensors(compiled(args, kwargs), args, kwargs), tensors(call(*same), same)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert len(graphs) == 2


@pytest.mark.parametrize("number", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_no_node_without_a_slot_is_accepted(where, backend, number):
    def step(tree, table, lens):
        rkt.tree_slots(tree, table, lens, 4)
        return rkt.accept_tree(tree, tree.tokens).counts

    with torch.device(where):
        tree = rkt.tree_from_parents(torch.zeros(4, 4, dtype=torch.int32), torch.arange(-1, 3).repeat(4, 1))
        table, lens = torch.arange(4)[:, None], torch.tensor([0, 2, 4, -1])
    tree.sizes = 4 if number else tree.sizes
    run = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    assert run(tree, table, lens).tolist() == tree.sizes.tolist() == [4, 2, 0, 4]


def test_out_is_filled_and_returned(where):
    _, args, kwargs = samples(where)[NAMES.index("build_tree")]
    wanted = rkt.build_tree(*args, **kwargs)
    out = pytree.tree_map(torch.zeros_like, wanted)
    assert rkt.build_tree(*args, **kwargs, out=out) is out
    torch.testing.assert_close(tensors(out), tensors(wanted))


def test_an_exported_program_takes_and_gives_pytrees_after_saving(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, args, plan):
            return rkt.tree_attention(*args, scale=0.125, plan=plan), args[-1]

    _, args, kwargs = next(sample for sample in samples("cpu") if "plan" in sample[2])
    inputs = pytree.tree_map(torch.clone, (args, kwargs["plan"]))
    program = torch.export.export(Attend(), inputs)
    program.example_inputs = None  # which would be pickled
    torch.export.save(program, tmp_path / "program.pt2")
    o, tree = torch.export.load(tmp_path / "program.pt2").module()(*inputs)
    assert torch.equal(o, Attend()(*inputs)[0]) and tree.max_depth == args[-1].max_depth


def test_results_carry_no_gradient(where):
    logits = torch.randn(2, 50, device=where, requires_grad=True)
    assert not rkt.topk_log_probs(logits, 3)[0].requires_grad


@each_sample
def test_a_tensor_that_is_written_gets_a_new_version(where, index):
    name, args, kwargs = samples(where)[index]
    given = tensors(args, kwargs)
    before = [(tensor.clone(), tensor._version) for tensor in given]
    find(rkt, name)(*args, **kwargs)
    bumped = [tensor._version > version for tensor, (_, version) in zip(given, before, strict=True)]
    assert all(new or torch.equal(tensor, old) for tensor, (old, _), new in zip(given, before, bumped, strict=True))
    assert any(bumped) == any(spec.written for spec in operations[name].inputs.values())


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_autograd_refuses_a_saved_tensor_that_was_written(where, backend):
    def norm(x, weight, residual):
        return rkt.add_rms_norm(x, weight, residual=residual)

    x, residual, factor = (torch.ones(2, 8, dtype=torch.bfloat16, device=where) for _ in range(3))
    loss = (factor.requires_grad_() * residual).sum()
    (torch.compile(norm, backend=backend) if backend else norm)(x, x[0], residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():  # whose tensors have no version
        norm(x, x[0], residual := residual.clone())
    assert (residual == 3).all()


def test_the_core_tells_autograd_too():
    x, saved, factor = torch.ones(3, 2, 8, device="cuda" if torch.cuda.is_available() else "cpu").half()
    loss = (factor.clone().requires_grad_() * (saved := saved.clone())).sum()
    rk.add_rms_norm(x, x[0], residual=saved, device=x.device.type)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": np.zeros((2, 5))}, TypeError, "logits is a ndarray; rtkernels.torch takes tensors"),
        ({"logits": torch.zeros(2, 5, dtype=torch.float64)}, TypeError, "logits is float64"),
        ({"temperature": torch.ones(3), "seeds": 1}, ValueError, r"temperature has shape \[3\]"),
        ({"out": torch.zeros(3)}, ValueError, r"out.tokens is \[3\] on cpu; it should be \[2\]"),
        ({"out": torch.zeros(2)}, TypeError, "out.tokens is torch.float32"),
        ({"device": "cuda"}, ValueError, "device is 'cuda', but a tensor is on cpu"),
        ({"stream": "main"}, TypeError, "stream is 'main'"),
    ],
)
def test_wrong_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rkt.sample_tokens(**{"logits": torch.zeros(2, 5), **change})


def test_only_this_layer_imports_torch():
    code = "import sys, rtkernels, rtkernels.cli; assert 'torch' not in sys.modules; import rtkernels.torch"
    assert python("-c", code).stderr == ""
