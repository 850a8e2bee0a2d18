import dataclasses

import numpy as np
import pytest

import rtkernels as rk

PARENTS = [-1, 0, 0, 2, 1, 3, 3, 0, 5, 8, 4]


class Case:
    """Small whole numbers, so that every sum is exact and many tie."""

    def __init__(self, prefixes, parents, heads, page_size, fp8=False):
        rng, self.prefixes, self.parents, self.page_size = np.random.default_rng(0), prefixes, parents, page_size
        batch, nodes = len(prefixes), len(parents)
        columns = -(-(max(prefixes) + nodes) // page_size)
        self.table = rng.permutation(batch * columns).reshape(batch, -1)
        self.q = rng.integers(-1, 2, (batch, nodes, heads, 128)).astype("bfloat16")
        self.weights = rng.integers(-1, 3, (batch, nodes, heads)).astype("f")
        values = rng.integers(-1, 2, (batch * columns, page_size, 128))
        scales = 2 ** rng.integers(0, 2, values.shape[:2]).astype("f")
        self.keys = values * scales[..., None]
        packed = [values.astype("float8_e4m3fn").view("u1").reshape(len(values), -1), scales.view("u1")]
        self.cache = np.hstack(packed) if fp8 else self.keys.astype("bfloat16")
        self.sizes = [max(nodes - b, 1) for b in range(batch)]

    @property
    def tree(self):
        parents = [self.parents] * len(self.sizes)
        return rk.tree_from_parents(parents, parents, sizes=self.sizes, device="cpu")

    def wanted(self, b, node, k, stride):
        if self.prefixes[b] < 0:
            return []
        path = [node]
        while path[0] > 0:
            path.insert(0, self.parents[path[0]])
        text = [*range(self.prefixes[b]), *(self.prefixes[b] + one for one in path)]
        places = [(self.table[b, token // self.page_size], token % self.page_size) for token in text]
        scores = [self.weights[b, node] @ (self.q[b, node].astype(float) @ self.keys[at]).clip(0) for at in places]
        best = sorted(sorted(range(len(text)), key=lambda i: -scores[i])[:k])
        return [places[i][0] * stride + places[i][1] for i in best]


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("prefixes", "parents", "heads", "page_size", "fp8", "k"),
    [
        ([150, 3, -1], PARENTS, 20, 16, False, 9),
        ([61, 0], PARENTS[:3], 64, 1, True, 40),
        pytest.param([700], [-1], 1, 64, True, 300, marks=pytest.mark.exhaustive),
        pytest.param([5], [-1, *(i // 2 for i in range(39))], 2, 4, False, 7, marks=pytest.mark.exhaustive),
        pytest.param([70], [-1, *(i // 3 for i in range(18))], 3, 2, True, 30, marks=pytest.mark.exhaustive),
        pytest.param([70000], [-1, *(i // 3 for i in range(18))], 8, 64, False, 2048, marks=pytest.mark.gpu),
        pytest.param([33000, 2040], PARENTS, 64, 64, True, 2048, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_each_node_gets_the_best_of_its_own_text(device, backend, prefixes, parents, heads, page_size, fp8, k):
    case, stride = Case(prefixes, parents, heads, page_size, fp8), page_size + 3
    arrays = (case.q, case.weights, case.cache, case.table, prefixes)
    slots, lasts = rk.select_tokens(*arrays, case.tree, k, page_stride=stride, backend=backend, device=device)
    for b, node in np.ndindex(lasts.shape):
        wanted = case.wanted(b, node, k, stride) if node < case.sizes[b] else []
        assert lasts[b, node] + 1 == len(wanted) and slots[b, node].tolist() == wanted + [-1] * (k - len(wanted))


def is_sampled(tokens):
    """By the kernel, for its first guess of the k-th score."""
    return np.arange(tokens) // 8 % -(-tokens // 8192) == 0


@pytest.mark.parametrize(
    ("scores", "k"),
    [
        pytest.param(lambda rng, n: rng.standard_normal(n), 700, id="spread"),
        pytest.param(lambda rng, n: rng.uniform(1, 1.1, n), 700, id="alike in their top bits"),
        pytest.param(lambda rng, n: np.maximum(rng.standard_normal(n) - 2, 0), 700, id="nearly all tied"),
        pytest.param(lambda rng, n: rng.standard_normal(n), 8500, id="too many to list"),
        pytest.param(lambda rng, n: rng.exponential(1, n) * is_sampled(n), 2000, id="the best are all sampled"),
        pytest.param(lambda rng, n: rng.random(n) + ~is_sampled(n), 700, id="none of the best is sampled"),
    ],
)
@pytest.mark.parametrize("pages", [516, pytest.param(2049, marks=pytest.mark.gpu)])
def test_a_long_text_s_best_are_found_however_the_scores_lie(cuda, scores, k, pages):
    scales = scores(np.random.default_rng(0), pages * 64).astype("f")
    ones, q = np.ones((pages, 64 * 128), "float8_e4m3fn"), np.eye(1, 128, dtype="bfloat16")[None]
    cache = np.hstack([ones.view("u1"), scales.reshape(pages, 64).view("u1")])
    paged = (cache, np.arange(pages), pages * 64 - 1)
    slots, _ = rk.select_tokens(q, np.ones((1, 1), "f"), *paged, None, k, device="cuda")
    assert slots[0].tolist() == sorted(np.argsort(-scales, kind="stable")[:k])


@pytest.mark.every_case
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_with_fp8_keys_each_head_s_query_is_rounded_by_its_own_scale(device, backend):
    """Key i picks value i of each head. A head that isn't finite counts for nothing."""
    values = np.zeros((3, 128))
    values[0, :4], values[1, 4:8], values[2, :9] = (1, 1.0625, 1.1875, 1.75), (1.125, 1.9375, 1.0625, 1.875), np.inf
    rounded = np.array([1, 1, 1.25, 1.75, 1.125, 2, 1, 1.875, 0])
    q, weights = (values * [[2**20], [2**-13], [1]]).astype("bfloat16")[None], np.float32([[2**-20, 2**13, 1]])
    cache = np.hstack([np.eye(16, 128).astype("float8_e4m3fn").view("u1").ravel(), np.ones(16, "f").view("u1")])
    for k in range(1, 9):
        slots, _ = rk.select_tokens(q, weights, cache[None], [0], 8, None, k, backend=backend, device=device)
        assert slots[0].tolist() == sorted(np.argsort(-rounded, kind="stable")[:k])


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_rounding_swaps_only_near_ties(cuda, backend, fp8):
    rng, case = np.random.default_rng(0), Case([999], [-1], 64, 8, fp8)
    case.q = rng.standard_normal(case.q.shape).astype("float8_e4m3fn").astype("bfloat16")
    case.weights, table = rng.standard_normal(case.weights.shape, "f"), np.arange(125)
    slots, _ = rk.select_tokens(
        case.q, case.weights, case.cache, table[None], [999], None, 99, backend=backend, device="cuda"
    )
    scores = (case.keys.reshape(-1, 128) @ case.q[0, 0].astype(float).T).clip(0) @ case.weights[0, 0]
    assert scores[slots[0, 0]].min() >= np.delete(scores, slots[0, 0]).max() - 2**-9 * scores.std()


def test_with_no_tree_the_nodes_are_a_chain(device):
    case = Case([2], [*range(-1, 69)], 3, 8)
    slots, lasts = rk.select_tokens(case.q[0], case.weights[0], case.cache, case.table[0], 2, None, 5, device=device)
    assert [row[: last + 1].tolist() for row, last in zip(slots, lasts, strict=True)] == [
        case.wanted(0, node, 5, 8) for node in range(70)
    ]


def test_bad_device_values_stay_in_bounds(cuda):
    case = Case([20, 20], PARENTS[:2], 2, 4)
    case.table[0, 1], case.cache[case.table[0, 0]] = 10**6, np.nan
    arrays = map(rk.to_device, (case.q, case.weights, case.cache, case.table, np.array([2**40, 20])))
    slots, lasts = (one.numpy() for one in rk.select_tokens(*arrays, None, 30))
    assert lasts.tolist() == [[23, 23], [20, 21]] and (slots[0, :, 4:8] == -1).all()
    assert slots[1, 1, :22].tolist() == case.wanted(1, 1, 30, 4)


@pytest.mark.parametrize("rate", [1, 4])
def test_a_bad_mask_and_bad_pages_stay_in_bounds_where_there_is_a_choice(cuda, rate):
    case = Case([20, 20], PARENTS, 2, 4)
    case.table[0, 1], case.table[1, 0] = 10**6, -5
    mask = np.random.default_rng(0).integers(0, 2**32, case.tree.mask.shape).astype(case.tree.mask.dtype)
    tree = dataclasses.replace(case.tree, mask=rk.to_device(mask), sizes=rk.to_device(np.int32([99, 5])))
    arrays = map(rk.to_device, (case.q, case.weights, case.cache, case.table, np.array([20 * rate] * 2)))
    slots, lasts = (one.numpy() for one in rk.select_tokens(*arrays, tree, 18, rate=rate))
    assert lasts.tolist() == [[17] * 11, [17] * 5 + [-1] * 6] and -1 <= slots.min() <= slots.max() < 4 * len(case.cache)


def test_wrong_arguments_are_named():
    case = Case([5], PARENTS, 2, 4)
    given = {"q": case.q, "weights": case.weights, "cache": case.cache, "block_table": case.table, "prefix_lens": [5]}
    for change, message in [
        ({"q": case.q[..., :64]}, "q has shape"),
        ({"weights": case.weights[:, :2]}, "weights has shape"),
        ({"page_stride": 2}, "page_stride is 2"),
        ({"prefix_lens": [6]}, "give it more pages"),
        ({"k": 0}, "k is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.select_tokens(**given | {"tree": case.tree, "k": 3} | change, device="cpu")
    with pytest.raises(TypeError, match="for fp8 uint8 pages with their scales"):
        rk.select_tokens(**given | {"cache": case.cache.astype("float8_e4m3fn")}, tree=None, k=3, device="cpu")


@pytest.mark.parametrize("interleaved", [False, True])
def test_with_a_bias_keys_get_a_layer_norm_and_rope_on_their_first_half(device, interleaved):
    rng, cache = np.random.default_rng(0), np.zeros((2, 4, 128), "bfloat16")
    x, (weight, bias) = (3 + rng.standard_normal((5, 128))).astype("bfloat16"), rng.standard_normal((2, 128), "f")
    angles, slots = rng.uniform(0, 6, (5, 32)), [7, 0, 3, 2, 5]
    cos_sin, options = np.hstack([np.cos(angles), np.sin(angles)]), {"interleaved": interleaved, "hadamard": False}
    rk.store_index_k(x, weight, cos_sin, np.arange(5), slots, cache, bias=bias, **options, device=device)

    wide = x.astype(float)
    wanted = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) * weight + bias
    real, imaginary = (np.s_[:, :64:2], np.s_[:, 1:64:2]) if interleaved else (np.s_[:, :32], np.s_[:, 32:64])
    turned = (wanted[real] + 1j * wanted[imaginary]) * np.exp(1j * angles)
    wanted[real], wanted[imaginary] = turned.real, turned.imag
    np.testing.assert_allclose(cache.reshape(8, 128)[slots].astype(float), wanted, 2**-8, 1e-5)
