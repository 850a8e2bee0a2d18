"""The promises that tree_mla_attention and tree_attention share."""

import dataclasses

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.runtime import memory
from rtkernels.runtime.device import get_device
from tests.ops.attention_cases import TOLERANCE, Case
from tests.support import late_copy, torch_capture

gpu = pytest.mark.gpu


@pytest.fixture(params=["mla", "gqa"])
def random_case(request):
    """Case.random. A grouped-query case has that many heads for each of two KV heads."""

    def grouped(prefix_lens, nodes, heads, *arguments, **keywords):
        return Case.random(prefix_lens, nodes, 2 * heads, *arguments, **keywords, kv=(2, 128))

    return grouped if request.param == "gqa" else Case.random


@gpu(free_gib=10)
def test_a_long_prefix_on_slots_beyond_2_to_the_31_elements(random_case, backend):
    case = random_case([3008], 3, 2, page_size=16)
    case.block_table = np.concatenate([np.tile(case.block_table[:, :188], 89), case.block_table], 1)
    case.prefix_lens *= 90
    arrays, first_page = case.on_device(), 2**31 // case.caches[0][0].size + 1
    for index, cache in enumerate(case.caches, 1):
        arrays[index] = rk.empty((first_page + len(cache), *cache.shape[1:]), "bfloat16")
        arrays[index][first_page:].copy_from(cache)
    arrays[-3] = rk.to_device(case.block_table + first_page)
    case.check(*case.run(backend, arrays))


def test_a_non_ancestors_row_changes_no_bit(random_case, backend):
    case = random_case([45], 36, 2)
    before = case.run(backend)
    changed = [1, 20, 35]
    for cache in case.caches:
        for node, value in zip(changed, (3e38, -1e4, 0), strict=True):
            cache[case.rows(0, 45 + node)] = value
    after = case.run(backend)
    blind = ~np.unpackbits(case.tree.mask.view(np.uint8), -1, bitorder="little")[0][:, changed].any(-1)
    assert blind.sum() > 3 and not blind.all()
    for old, new in zip(before, after, strict=True):
        assert (
            old[0, blind].tobytes() == new[0, blind].tobytes() and old[0, ~blind].tobytes() != new[0, ~blind].tobytes()
        )


def test_splits_in_which_a_row_sees_nothing(random_case, backend, many_sms):
    case = random_case([0], 500, 1)
    case.tree = rk.tree_from_parents([[0] * 500], [[-1] + [0] * 499], device="cpu")  # each sees itself and the root
    case.check(*case.run(backend))


def test_a_plan_gives_the_same_bits_and_a_stale_one_is_still_right(random_case, backend):
    case = random_case([420, 3], 2, 3)
    arrays = case.on_device()
    plan = case.plan(arrays[-2], arrays[-1])
    assert case.run(backend, arrays, plan=plan)[0].tobytes() == case.run(backend, arrays)[0].tobytes()
    first = plan._cuts.numpy()
    plan._cuts.fill(-1)
    assert case.plan(arrays[-2], arrays[-1], out=plan)._cuts.numpy().tobytes() == first.tobytes()  # all is written
    assert case.plan(rk.to_device([40, 99999]), arrays[-1], out=plan) is plan
    case.check(*case.run(backend, arrays, plan=plan))
    with pytest.raises(ValueError, match=r"plan is .* 4 heads"):
        case.run(backend, arrays, plan=rk.plan_attention(arrays[-2], arrays[-1], 4, kv_heads=case.kv_heads))


@pytest.mark.parametrize("length", [500, pytest.param(32768, marks=gpu)])
@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_captured_short_replays_long_on_a_workspace_of_garbage(random_case, backend, length, planned):
    case = random_case([length], 4, 8, 64)
    arrays, out, grown = case.on_device(), case.poisoned_out(), rk.Workspace()
    arrays[-2].copy_from([1])
    case.attend(*arrays, workspace=grown)
    scratch = rk.empty(grown.nbytes, np.uint8).fill(0xFF)
    with rk.capture() as graph:
        plan = case.plan(arrays[-2], arrays[-1]) if planned else None
        keywords = {"backend": backend, "plan": plan, "workspace": rk.Workspace(scratch)}
        case.attend(*arrays, return_lse=True, out=out, **keywords)
    arrays[-2].copy_from([length])
    graph.replay()
    case.check(*out)
    assert out[0].numpy().tobytes() == case.run(backend)[0].tobytes()


def test_strided_arrays_int64_and_no_batch_axis(random_case, backend):
    case = random_case([170, 40], 5, 3, page_size=8)

    def spread(array):
        """The same values, inside a larger array of NaN."""
        large = np.full([2 * length for length in array.shape[:-1]] + [640], np.nan, array.dtype)
        inside = (*[slice(1, None, 2)] * (array.ndim - 1), slice(8, 8 + array.shape[-1]))
        large[inside] = array
        return rk.to_device(large)[inside]

    q, o, *caches = map(spread, (case.q, case.q[..., : case.o_shape[-1]], *case.caches))
    table, lens, tree = (
        rk.to_device(case.block_table, "int64"),
        rk.to_device(case.prefix_lens, "int64"),
        case.on_device()[-1],
    )
    assert case.attend(q, *caches, table, lens, tree, backend=backend, out=o) is o
    case.check(o)
    one = dataclasses.replace(tree, mask=tree.mask[1], sizes=tree.sizes[1])
    alone = case.attend(q[1], *caches, table[1], 40, one, backend=backend)
    case.check(np.stack([o.numpy()[0], alone.numpy()]))


def test_bad_device_values_do_what_is_promised_and_stay_in_their_request(random_case, backend):
    case = random_case([144, 140, 140, 140, 140], 3, 2, page_size=8)
    case.block_table = case.block_table[:, :18]
    arrays, table = case.on_device(), case.block_table.astype(np.int64)
    # Pages outside the cache read as zeros, even where an int64's low half names a page inside it.
    for cache in case.caches:
        cache[table[1, :6]] = 0
    table[1, :6] = [-5, 2**33, 10**6, 2**32 + table[3, 0], table[3, 0] - 2**32, 2**31 + 4]
    lens, sizes = np.array([2**40, 140, 140, 140, 140]), np.array([3, 3, 2**30, 3, -7], "i")
    arrays[-3], arrays[-2], arrays[-1].sizes = map(rk.to_device, (table, lens, sizes))
    # Sizes are clamped, and tokens beyond the table are hidden: the first request sees its 144 and none of its nodes.
    case.tree.sizes[4], case.tree.mask[0] = 0, 0
    case.block_table = np.pad(case.block_table, ((0, 0), (0, 1)), "edge")
    case.check(*case.run(backend, arrays))


def test_a_tree_of_no_nodes_is_padding(random_case, device):
    case = random_case([20, 9], 3, 2)
    case.tree.sizes[0], case.block_table[0] = 0, -1
    o, lse = case.attend(*case.on_host(), return_lse=True, device=device)
    assert not o[0].any() and np.isneginf(lse[0]).all()
    case.check(o, lse)


@pytest.mark.parametrize(("dtype", "size"), [("float16", 12000), ("float16", -60000), ("bfloat16", 3e15)])
def test_huge_equal_scores_give_the_mean_of_the_values(random_case, backend, dtype, size):
    """Logits of 1e9 and more, in pieces of unequal length. MLA's first 512 columns are its values, so q skips them."""
    case = random_case([700], 3, 2, dtype=dtype)
    case.q[:] = 0
    case.q[..., -64:], case.caches[0][..., -64:] = abs(size), size
    case.check(*case.run(backend))


def test_large_scores_that_keep_rising(random_case, backend):
    """Every product is exact. The peak passes from ordinary to huge, in steps of a little and of a lot."""
    case = random_case([600], 3, 2, dtype="float16")
    case.q[:], case.caches[0][..., -2:] = 0, 0
    case.q[..., -2:], case.options["scale"] = (4096, 1), np.log(2)
    rows, tokens = case.rows(0, np.arange(603)), np.arange(603)
    case.caches[0][..., -2].T[..., rows[1], rows[0]] = np.minimum(tokens // 20, 20)
    case.caches[0][..., -1].T[..., rows[1], rows[0]] = tokens // 30
    case.check(*case.run(backend))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_where_values_cancel_the_error_is_small_beside_the_values(random_case, backend, dtype):
    """Outliers of either sign in the values. Their mean is then far smaller than they are, and less exact."""
    case, rng = random_case([300], 4, 4, dtype=dtype), np.random.default_rng(1)
    values = case.caches[-1]
    values[..., :2] = 200 * rng.choice([-1, 1], values[..., :2].shape)
    case.q[..., :2] = 0
    error = np.linalg.norm(case.run(backend)[0].astype(float) - case.in_float64()[0], axis=-1)
    assert (error <= TOLERANCE[dtype] * 200 * 2**0.5).all() and error.any()


@pytest.mark.parametrize("prefix_lens", [[20], [20, 9]])
def test_queries_without_a_batch_axis_are_blamed_beside_a_batch(random_case, device, prefix_lens):
    case = random_case(prefix_lens, 3, 2)
    q, *rest = case.on_host()
    with pytest.raises(ValueError, match=rf"^q has shape .* should be \[{len(q)}, N, H, D\]"):
        case.attend(q.reshape(-1, *q.shape[2:]), *rest, device=device)


def test_float32_runs_on_the_cpu_alone(random_case, cuda):
    case = random_case([50, -1], 5, 2, dtype="float32")
    o, lse = case.attend(*case.on_host(), return_lse=True, device="cpu")
    assert o.dtype == np.float32
    case.check(o, lse)
    for arrays in (case.on_host(), case.on_device()):
        with pytest.raises(TypeError, match="q is float32, which only the CPU takes"):
            case.attend(*arrays, device=cuda)


def test_host_arrays(random_case, device):
    case = random_case([20, -1], 3, 2)
    plan = case.plan(case.prefix_lens, case.tree, device=device)
    q, *caches, table, lens, tree = case.on_host()
    o = case.attend(q.astype(float), *caches, table.tolist(), lens, tree, plan=plan, device=device)
    assert isinstance(o, np.ndarray) and o.dtype == q.dtype
    case.check(o)


def test_wrong_device_arguments_are_named(random_case, cuda, monkeypatch):
    case = random_case([20], 3, 2)
    q, *rest = case.on_device()
    with pytest.raises(ValueError, match="q has rows that don't start on 16-byte"):
        case.attend(rk.empty(q.size + 1, q.dtype)[1:].reshape(q.shape), *rest)
    with pytest.raises(ValueError, match="workspace has 256 bytes; this call needs"):
        case.attend(q, *rest, workspace=rk.Workspace(rk.empty(64)))
    monkeypatch.setattr(get_device(), "max_shared_bytes", 99 << 10)
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        case.attend(q, *rest, scale=0.5, backend="hopper")


def test_the_workspace_does_not_grow_with_the_context_and_then_nothing_is_allocated(random_case, cuda, monkeypatch):
    short, long, workspace = random_case([1], 2, 2), random_case([300], 2, 2), rk.Workspace()
    short.run("auto", workspace=workspace)
    arrays, out = long.on_device(), long.poisoned_out()
    monkeypatch.setattr(memory, "allocate", None)
    long.check(long.attend(*arrays, out=out[0], workspace=workspace))


@pytest.mark.parametrize(
    ("prefix_lens", "nodes", "runs"), [([500, 31], 9, 3), pytest.param([5000, 31, 900, 2000], 33, 30, marks=gpu)]
)
def test_bits_repeat(random_case, backend, prefix_lens, nodes, runs):
    case = random_case(prefix_lens, nodes, 8, 64)
    arrays = case.on_device()
    assert len({case.run(backend, arrays)[0].tobytes() for _ in range(runs)}) == 1


@gpu(capability=(9, 0))
@pytest.mark.parametrize("late", ["q", "keys", "values", "table", "lens", "mask", "sizes", "lens, planned"])
def test_an_input_that_arrives_late_is_seen(random_case, backend, late):
    case = random_case([300], 5, 4)
    arrays, out, workspace = case.on_device(), case.poisoned_out(), rk.Workspace()
    named = dict(zip(("q", "keys"), arrays, strict=False)) | dict(
        zip(("values", "table", "lens"), arrays[-4:], strict=False)
    )
    named |= {"mask": arrays[-1].mask, "sizes": arrays[-1].sizes}
    target = named[late.split(",")[0]]
    real, plan = rk.to_device(target.numpy()), case.plan(arrays[-2], arrays[-1])
    expected = case.run(backend, arrays)[0]
    with rk.Stream():
        for _ in range(2):  # the first round loads the kernels
            target.fill(0)
            late_copy(real, target, ms=5)
            planned = case.plan(arrays[-2], arrays[-1], out=plan) if "planned" in late else None
            case.attend(*arrays, backend=backend, plan=planned, out=out[0], workspace=workspace)
    assert out[0].numpy().tobytes() == expected.tobytes()


@gpu
def test_capture_under_torch(random_case):
    torch = pytest.importorskip("torch")
    case = random_case([900, 50], 9, 8)
    *tensors, tree = (array if isinstance(array, rk.Tree) else torch.from_dlpack(array) for array in case.on_device())
    workspace, graph = rk.Workspace(), torch.cuda.CUDAGraph()
    o = torch.from_dlpack(case.attend(*tensors, tree, workspace=workspace))
    with torch_capture(torch, graph):
        o.fill_(np.nan)
        for missing in (None, rk.Workspace()):
            with pytest.raises(ValueError, match=r"needs.* workspace="):
                case.attend(*tensors, tree, out=o, workspace=missing)
        case.attend(*tensors, tree, out=o, workspace=workspace)
    graph.replay()
    case.check(o.float().cpu().numpy())
