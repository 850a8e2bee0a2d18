"""The paged-cache operations together: in graphs, behind a late producer, and in a very large cache."""

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.ops.kv.compact_kv import CompactKv
from tests.ops.paged import (
    WIDTHS,
    accepted_of,
    assert_same_bytes,
    assert_stored,
    empty_cache,
    random_bytes,
    shuffled_table,
    store,
    store_inputs,
    token_bytes,
    tree_of,
)
from tests.support import late_copy, torch_capture

LAYOUTS = ["rows", "rows", "index_fp8"]
DEPTHS = np.array([[0, 1, 1, 2, 2, 3]] * 3, np.int32)
COUNTS, PATH = np.array([4, 2, 3], np.int32), np.array([[0, 2, 4, 5], [0, 2, -1, -1], [0, 1, 3, -1]], np.int32)


class Step:
    """Slots, the three stores and compaction, on arrays that `upload` makes."""

    def __init__(self, upload):
        rng = np.random.default_rng(0)
        self.tree, self.accepted = tree_of(upload(DEPTHS), 6), accepted_of(upload(COUNTS), upload(PATH))
        self.table, self.lengths = upload(shuffled_table(rng, 3, 32, 4)), upload(np.array([3, -1, 6]))
        self.sources = [list(map(upload, store_inputs(rng, kind, (3, 6), 96)[:3])) for kind in WIDTHS]
        self.caches = [upload(empty_cache(rng, kind, 24, 4)) for kind in WIDTHS]
        self.places = tuple(upload(np.zeros((3, 6), np.int64)) for _ in range(2))

    def __call__(self):
        rk.tree_slots(self.tree, self.table, self.lengths, 4, out=self.places)
        for kind, sources, cache in zip(WIDTHS, self.sources, self.caches, strict=True):
            store(kind, *sources, *self.places, cache)
        rk.compact_kv(self.caches, self.accepted, self.table, self.lengths, layouts=LAYOUTS, out=self.lengths)

    def assert_ran_five_times(self):
        eager = Step(np.copy)
        for _ in range(5):
            eager()
        assert rk.DeviceArray(self.lengths).numpy().tolist() == eager.lengths.tolist() == [23, -1, 21]
        for cache, expected in zip(self.caches, eager.caches, strict=True):
            assert_same_bytes(rk.DeviceArray(cache), expected)


@pytest.mark.parametrize("pdl", [True, False])
def test_our_graph_follows_the_lengths(cuda, pdl):
    step, earlier = Step(rk.to_device), rk.set_pdl(pdl)
    try:
        with rk.capture() as graph:
            step()
    finally:
        rk.set_pdl(earlier)
    for _ in range(5):
        graph.replay()
    step.assert_ran_five_times()


@pytest.mark.gpu
def test_torchs_graph_follows_the_lengths(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    step, graph = Step(lambda array: torch.from_dlpack(rk.to_device(array)).clone()), torch.cuda.CUDAGraph()
    with torch_capture(torch, graph):
        step()
    for _ in range(5):
        graph.replay()
    torch.cuda.synchronize()
    step.assert_ran_five_times()


def late_cases():
    """Each operation works in place on its arrays, results included."""
    rng = np.random.default_rng(1)
    table, lengths = shuffled_table(rng, 3, 32, 4), np.array([3, 9, 6], np.int32)

    def slots(depths, sizes, table, lengths, out):
        rk.tree_slots(tree_of(depths, sizes), table, lengths, 4, out=tuple(out))

    def compact(counts, path, table, lengths, out, *caches):
        rk.compact_kv(caches, accepted_of(counts, path), table, lengths, layouts=LAYOUTS, out=out)

    def compact_in_place(counts, path, table, lengths, *caches):
        compact(counts, path, table, lengths, lengths, *caches)

    caches = [empty_cache(rng, kind, 24, 4) for kind in WIDTHS]
    yield slots, [DEPTHS, COUNTS, table, lengths, np.stack([DEPTHS] * 2)]
    yield compact, [COUNTS, PATH, table, lengths, 0 * lengths, *caches]
    yield compact_in_place, [COUNTS, PATH, table, lengths, *caches]
    for kind, cache in zip(WIDTHS, caches, strict=True):
        yield lambda *arrays, kind=kind: store(kind, *arrays), [*store_inputs(rng, kind, (3, 6), 96), cache]
    rows, places = random_bytes(rng, (2, 18, 2, 64), "float16"), rng.choice(96, 18, replace=False)
    yield rk.store_kv, [*rows, places, *random_bytes(rng, (2, 24, 4, 2, 64), "float16")]


@pytest.mark.gpu(capability=(9, 0))
@pytest.mark.parametrize(("operation", "arrays"), list(late_cases()))
def test_inputs_that_arrive_late_are_seen(cuda, operation, arrays):
    blocks = [array.tobytes() + bytes(-array.nbytes % 16) for array in arrays]
    real = rk.to_device(np.frombuffer(b"".join(blocks), np.uint8))
    late, starts = rk.empty(real.shape, np.uint8), np.cumsum([0, *map(len, blocks)]).tolist()
    views = [late[at : at + a.nbytes].view(a.dtype).reshape(a.shape) for a, at in zip(arrays, starts, strict=False)]
    with rk.Stream():
        for _ in range(2):  # the first round loads the kernels
            late.fill(0)
            late_copy(real, late, ms=5)
            operation(*views)
    expected = [array.copy() for array in arrays]
    operation(*expected)
    for view, array in zip(views, expected, strict=True):
        assert_same_bytes(view, array)


@pytest.mark.gpu(capability=(9, 0))
def test_the_kernel_that_writes_lengths_in_place_waits_too(cuda, monkeypatch):
    """The moves are left out, as their own wait would hide a missing one. No other test has these shapes."""
    steps = CompactKv.steps
    monkeypatch.setattr(CompactKv, "steps", lambda *arguments: steps(*arguments)[1:])
    real, late = rk.to_device([[2] * 11, range(11)], np.int32), rk.empty((2, 11), np.int32)
    caches, zeros = [rk.empty((1, 1, 1))], rk.empty((11, 3), np.int32).fill(0)
    with rk.Stream():
        for _ in range(2):
            late.fill(0)
            late_copy(real, late, ms=5)
            rk.compact_kv(caches, accepted_of(late[0], zeros), zeros, late[1], out=late[1])
    assert late.numpy()[1].tolist() == list(range(2, 13))


@pytest.mark.gpu(free_gib=10)
@pytest.mark.parametrize(("kind", "pages"), [("mla", 120_000), ("index", 270_000), ("index_fp8", 520_000)])
def test_slots_whose_offsets_pass_32_bits(cuda, kind, pages):
    """The last two pages of a cache of more than 2^32 bytes, and more than 2^31 elements."""
    rng = np.random.default_rng(2)
    before = empty_cache(rng, kind, 2, 64)
    cache = rk.empty((pages, *before.shape[1:]), before.dtype)
    tail, first = cache[-2:].copy_from(before), (pages - 2) * 64
    table, lengths = rk.to_device([[pages - 1, pages - 2]], np.int32), rk.to_device([61], np.int32)
    positions, slots = rk.tree_slots(tree_of(rk.to_device(DEPTHS[:1]), 6), table, lengths, 64)
    assert (slots.numpy() - first).tolist() == [[125, 126, 127, 0, 1, 2]]

    x, weight, cos_sin, _, _ = store_inputs(rng, kind, (1, 6), 6)
    sources = [x, weight, np.vstack([cos_sin] * 2)]
    store(kind, *map(rk.to_device, sources), positions, slots, cache)
    assert_stored(kind, tail, before, [*sources, positions, slots.numpy() - first])

    fp8 = kind == "index_fp8"
    expected = token_bytes(tail.numpy(), fp8)
    expected[[126, 127, 0]] = expected[[127, 1, 2]]
    accepted = accepted_of(rk.to_device(COUNTS[:1]), rk.to_device(PATH[:1]))
    rk.compact_kv([cache], accepted, table, lengths, layouts=["index_fp8" if fp8 else "rows"])
    np.testing.assert_array_equal(token_bytes(tail.numpy(), fp8), expected)
