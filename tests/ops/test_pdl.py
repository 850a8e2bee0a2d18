"""Both ends of PDL: a kernel waits for its inputs, and one that writes metadata lets nothing start before it has."""

import functools

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.debug.nvidia.sass import disassemble
from rtkernels.dispatch.operation import operations
from tests.support import DRAFTS, KERNELS, assert_same, late_copy

on_hopper = pytest.mark.gpu(capability=(9, 0))
WRITE_METADATA = """build_tree build_tree_from_pairs build_tree_from_table tree_from_parents trim_tree tree_slots
accept_tree grow_tree append_tokens compact_kv dense_mask tree_from_mask to_sglang accepted_to_sglang"""
DRAFT = [DRAFTS["log_probs"][8:10], DRAFTS["token_ids"][8:10], DRAFTS["root_tokens"][8:10], np.array([9, 999], "i")]


def build(budget):
    return lambda *draft, **where: rk.build_tree(*draft[:2], budget, root_tokens=draft[2], budgets=draft[3], **where)


def accept(tokens, parents, sizes, targets, max_tokens, **where):
    tree = rk.Tree(tokens, parents, *[None] * 5, sizes, None, 15)
    return rk.accept_tree(tree, targets, max_tokens=max_tokens, **where)


def cases():
    for budget in (16, 64, 600):
        yield build(budget), DRAFT
        tree = build(budget)(*DRAFT, device="cpu")
        targets = np.take_along_axis(tree.tokens, np.maximum(tree.first_child, 0), 1)
        yield accept, [tree.tokens, tree.parents, tree.sizes, targets, np.array([2, 9], "i")]
    yield lambda *a, **where: rk.tree_from_parents(*a[:2], sizes=a[2], **where), [tree.tokens, tree.parents, tree.sizes]
    mask = rk.formats.dense_mask(build(63)(*DRAFT, device="cpu"), device="cpu")
    yield lambda words, **where: rk.formats.tree_from_mask(words.view(np.uint8), **where), [mask.view(np.int32)]


@on_hopper
@pytest.mark.parametrize(("operation", "inputs"), list(cases()))
def test_inputs_that_arrive_late_are_seen(operation, inputs):
    """Their producer lets the kernel start early, and then sleeps."""
    real = rk.to_device(np.concatenate([array.view(np.int32).ravel() for array in inputs]))
    late = rk.empty(real.shape, np.int32)
    ends = np.cumsum([array.size for array in inputs]).tolist()
    views = [late[end - a.size : end].view(a.dtype).reshape(a.shape) for a, end in zip(inputs, ends, strict=True)]
    with rk.Stream():
        out = operation(*views)
        for _ in range(2):  # the first round loads the producer
            late.fill(0)
            late_copy(real, late, ms=5)
            operation(*views, out=out)
    assert_same(out, operation(*inputs, device="cpu"))


@on_hopper
def test_the_layer_kernels_see_inputs_that_arrive_late():
    real = rk.to_device(np.random.default_rng(0).standard_normal((5, 2, 64)), "bfloat16")
    late, cos_sin = rk.empty(real.shape, real.dtype), rk.to_device(np.ones((2, 64), "f"))
    caches, where = rk.empty((2, 1, 2, 1, 64), real.dtype), rk.to_device([1, 0])
    tree = rk.tree_from_parents(rk.to_device([[0, 0]], "int32"), rk.to_device([[-1, 0]], "int32"))
    tail, state, gates = (
        rk.empty((1, 1, 64), real.dtype).fill(1),
        rk.empty((1, 1, 64, 64)).fill(1),
        rk.empty((1, 2, 1)).fill(1),
    )
    stacks = rk.empty((2, 16, 64), real.dtype).fill(0.5), rk.empty((2, 64, 8), real.dtype).fill(0.5)
    hopper_linear, beta = functools.partial(rk.linear, backend="hopper"), rk.empty((2, 64))
    for operation in (
        lambda x, **out: rk.add_rms_norm(x[0], x[1, 0], **out),
        lambda x, **out: rk.gated_activation(x, **out),
        lambda x, **out: rk.gate_heads(x[0], x[1], weight=x[2, 0], **out),
        lambda x, out=None: rk.delta_gates(x[0], x[1], *x[2], out=None if out is None else (out, beta))[0],
        lambda x, **out: rk.tree_conv(x[:1], x[1].reshape(64, 2), None, tail, 0, tree, **out),
        lambda x, **out: rk.tree_recurrence(
            *x[:3].reshape(3, 1, 2, 1, 64), cos_sin.reshape(1, 2, 1, 64), gates, state, 0, tree, **out
        ),
        lambda x, **out: hopper_linear(x[0], x[1:].reshape(8, 64), x[0, 0, :8], **out),
        lambda x, **out: hopper_linear(x[0], (real[1:].reshape(8, 64), x[1:].reshape(8, 64)), activation="silu", **out),
        lambda x, **out: hopper_linear(x[0], real[1:].reshape(8, 64), constant_weight=True, **out),
        lambda x, **out: rk.linear(x[0], x[1:].reshape(8, 64), x[0, 0, :8], backend="portable", **out),
        lambda x, **out: rk.linear(x[0], real[1:].reshape(8, 64), constant_weight=True, backend="portable", **out),
        *(
            lambda x, backend=backend, **out: rk.quantized_linear(
                x[0], rk.Quantized(x[1].view("int32").reshape(8, 8), x[2].reshape(8, 16)[:, :2]), backend=backend, **out
            )
            for backend in ("hopper", "portable")
        ),
        lambda x, **out: rk.experts(x[0], *rk.route_experts(x[0], x[1], 2), *stacks, shared=x[2], **out),
        lambda x, **out: rk.rope_store_kv(
            *x[:3].reshape(3, 2, 1, 64), cos_sin, where, where, *caches, q_weight=x[3, 0], **out
        ),
    ):
        with rk.Stream():
            expected, out = operation(real).numpy(), operation(late)
            for _ in range(2):
                late.fill(0)
                late_copy(real, late, ms=5)
                operation(late, out=out)
        assert out.numpy().tobytes() == expected.tobytes()


def triggers(kernel):
    return [one for one in disassemble(kernel.compile("sm_90a")).code if one.name == "PREEXIT"]


def test_a_trigger_shows_in_the_machine_code():
    assert [one.guard for one in triggers(rk.Kernel(KERNELS / "early.cuh", "trigger_before_store"))] == [""]


@pytest.mark.parametrize("name", WRITE_METADATA.split())
def test_what_writes_metadata_does_not_trigger(name):
    for variant in operations[name].variants:
        found = triggers(variant.kernel)
        if variant.entry.startswith("compact_kv"):  # it may where another launch writes the lengths
            found = [one for one in found if not one.guard]
        assert not found, variant.entry


@on_hopper
@pytest.mark.parametrize("name", ["build_tree", "tree_from_parents"])
def test_a_kernel_that_reads_a_tree_before_its_wait_finds_it_written(name):
    """As some of SGLang's read positions. These two run long enough that an early trigger would let it in."""
    draft, peek = [rk.to_device(array[:1]) for array in DRAFT[:2]], rk.Kernel(KERNELS / "timing.cuh", "peek")
    tree, out, seen = rk.build_tree(*draft, 2048), rk.Tree.empty(1, 2048), rk.empty(2, np.int32)
    with rk.Stream(), rk.capture() as graph:
        out.sizes.fill(0)
        if name == "build_tree":
            rk.build_tree(*draft, 2048, out=out)
        else:
            rk.tree_from_parents(tree.tokens, tree.parents, out=out)
        peek.launch(1, 1, out.sizes, seen, pdl=True)
    for _ in range(5):
        graph.replay()
        assert seen.numpy().tolist() == [2049, 2049]
