"""A whole step, compiled and captured."""

import pytest

torch = pytest.importorskip("torch")

import rtkernels.torch as rkt
from tests.support import torch_capture

VOCAB, PAGE, HEADS = 64, 16, 4


class Engine:
    """Random layers, in which every result depends on the caches and on the steps before."""

    def __init__(self, where, batch, layers=2, pages=8):
        random = torch.Generator().manual_seed(0)

        def normal(*shape):
            return torch.randn(shape, generator=random).to(where, torch.bfloat16)

        self.embedding, self.drafts = normal(VOCAB, HEADS + 2, 64), 3 * normal(VOCAB, 3, VOCAB)
        self.caches = [normal(batch * pages, PAGE, 1, 64) for _ in range(2 * layers)]
        self.table = torch.arange(batch * pages, device=where).view(batch, pages)
        self.roots = torch.arange(batch, dtype=torch.int32, device=where)
        self.lengths = self.roots + 20
        for tensor in (self.embedding, self.drafts, *self.caches, self.table, self.roots, self.lengths):
            torch._dynamo.mark_static_address(tensor)

    def step(self):
        tree = rkt.build_tree_from_logits(self.drafts[self.roots], 40, root_tokens=self.roots)
        positions, slots = rkt.tree_slots(tree, self.table, self.lengths, PAGE)
        plan = rkt.plan_attention(self.lengths, tree, HEADS, kv_heads=1)
        q, k, v = self.embedding[tree.tokens].split([HEADS, 1, 1], 2)
        for keys, values in zip(self.caches[::2], self.caches[1::2], strict=True):
            rkt.store_kv(k, v, slots, keys, values)
            q = rkt.tree_attention(q, keys, values, self.table, self.lengths, tree, scale=0.5, plan=plan)
        accepted = rkt.accept_tree(tree, rkt.sample_tokens(q[:, :, 0], temperature=0.01, seeds=7, positions=positions))
        rkt.compact_kv(self.caches, accepted, self.table, self.lengths, out=self.lengths)
        self.roots.copy_(accepted.last_tokens)
        return accepted


def assert_decodes_as_eager(step, engine, steps_so_far=0):
    eager = Engine(engine.roots.device, len(engine.roots), len(engine.caches) // 2)
    for _ in range(steps_so_far):
        eager.step()
    for _ in range(6):
        assert torch.equal(step().tokens, eager.step().tokens)
    assert (engine.lengths > engine.roots.new_tensor(range(len(engine.roots))) + 26 + steps_so_far).any()
    torch.testing.assert_close([engine.lengths, *engine.caches], [eager.lengths, *eager.caches], rtol=0, atol=0)


def test_inductor(where):
    engine = Engine(where, 8)
    assert_decodes_as_eager(torch.compile(engine.step, fullgraph=True), engine)


@pytest.mark.gpu
def test_reduce_overhead_replays_a_graph():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    engine = Engine("cuda", 8)
    compiled = torch.compile(engine.step, fullgraph=True, mode="reduce-overhead")

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return compiled()

    assert_decodes_as_eager(step, engine)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).get_roots().__next__()


def captured(layers):
    """The engine after one eager step, a function that replays its graph, and the memory that the graph holds."""
    engine, graph = Engine("cuda", 8, layers), torch.cuda.CUDAGraph()
    engine.step()
    with torch_capture(torch, graph):
        before = torch.cuda.memory_reserved()
        accepted = engine.step()
    return engine, lambda: graph.replay() or accepted, torch.cuda.memory_reserved() - before


@pytest.mark.gpu
def test_a_graph_needs_no_out_and_holds_scratch_for_one_layer():
    engine, replay, held = captured(61)
    assert_decodes_as_eager(replay, engine, steps_so_far=1)
    assert 0 < held <= captured(2)[2]


@pytest.mark.gpu
def test_record_stream_protects_a_result():
    logits, copy = torch.randn(50, 8, 5000, device="cuda"), torch.cuda.Stream()
    host = torch.zeros(50, 8, dtype=torch.int32).pin_memory()
    for step in range(50):
        tokens = rkt.sample_tokens(logits[step])
        copy.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copy):
            torch.cuda._sleep(1_000_000)
            host[step].copy_(tokens, non_blocking=True)
        tokens.record_stream(copy)
    torch.cuda.synchronize()
    assert torch.equal(host.long(), logits.argmax(-1).cpu())


@pytest.mark.gpu
def test_stream_argument_follows_that_streams_work():
    side, logits = torch.cuda.Stream(), torch.zeros(4, 100, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        logits[:, 7] = 1
    tokens = rkt.sample_tokens(logits, stream=side)
    side.synchronize()
    assert tokens.tolist() == [7] * 4
