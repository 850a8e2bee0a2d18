"""DeepSeek-V4's operations: a node gets just what its own text would, decoded a token at a time."""

import copy

import numpy as np
import pytest

import rtkernels as rk
from examples.sparse_layer import Layer
from tests.ops.layers.cases import normal

PARENTS = [-1, 0, 0, 2, 1, 3, 3, 0, 5, 8, 4, 9, 11, 12, 10]
PAGE = 8


def path_to(node):
    return [*path_to(PARENTS[node]), node] if node else [0]


def tree_of(batch):
    return rk.tree_from_parents(*[[PARENTS] * batch] * 2, sizes=[len(PARENTS) - b for b in range(batch)], device="cpu")


def paged(rng, prefixes, width, dtype):
    """A table, and a cache of random rows."""
    columns = (max(prefixes) + len(PARENTS)) // PAGE + 1
    table = rng.permutation(len(prefixes) * columns).reshape(-1, columns)
    return table, normal(rng, (table.size, PAGE, width), dtype)


def slot(table, token):
    return table[token // PAGE] * PAGE + token % PAGE


def pooled(values, gates, bias, overlap):
    """The last entry of a text's rows, in float64."""
    rate, size = len(bias), values.shape[1] // (1 + overlap)
    logits = gates.astype(float) + np.tile(bias, (len(gates) // rate, 1))
    parts = [np.s_[-rate:, -size:], *[np.s_[-2 * rate : -rate, :size]] * overlap]
    shares, rows = np.exp(np.vstack([logits[one] for one in parts])), np.vstack([values[one] for one in parts])
    return (shares * rows.astype(float)).sum(0) / shares.sum(0)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("rate", "overlap", "size", "prefixes", "dtype"),
    [(4, True, 128, [13, 0, -1], "bfloat16"), (128, False, 512, [254, 122], "float16"), (2, True, 8, [1], "bfloat16")],
)
def test_entries_are_pooled_along_each_branch(device, rate, overlap, size, prefixes, dtype):
    rng, tree = np.random.default_rng(0), tree_of(len(prefixes))
    table, rows = paged(rng, prefixes, 2 * (size << overlap), dtype)
    (values, gates), bias = np.split(rows, 2, -1), normal(rng, (rate, size << overlap), "f")
    got = rk.pool_entries(values, gates, bias, table, prefixes, tree, table[::-1], PAGE, overlap=overlap, device=device)
    for b, node in np.ndindex(len(prefixes), len(PARENTS)):
        text, (entry, position, place) = (
            [*range(prefixes[b]), *np.add(prefixes[b], path_to(node))],
            (x[b, node] for x in got),
        )
        if prefixes[b] < 0 or node >= tree.sizes[b] or len(text) % rate:
            assert place == -1 and not entry.any()
            continue
        own = np.split(rows.reshape(-1, rows.shape[2])[slot(table[b], np.array(text))], 2, -1)
        np.testing.assert_allclose(entry.astype(float), pooled(*own, bias, overlap), rtol=2**-8, atol=1e-4)
        assert (position, place) == (len(text) - rate, slot(table[::-1][b], prefixes[b] // rate + node))
    assert (got[2] >= 0).sum() > 1


def test_a_commit_and_a_prefill_give_the_accepted_nodes_bits(device):
    rng, tree, path = np.random.default_rng(0), tree_of(1), path_to(13)
    table, rows = paged(rng, [6], 64, "bfloat16")
    arrays = (*np.split(rows, 2, -1), normal(rng, (4, 32), "f"), table)
    in_tree = rk.pool_entries(*arrays, [6], tree, table, PAGE, overlap=True, device=device)[0][0, path]
    accepted = rk.Accepted(np.int32([len(path)]), np.int32([[*path, -1]]), None, None)
    rk.compact_kv([rows], accepted, table, [6])
    for start, nodes in ((6, accepted), (0, 6 + len(path))):
        entries, _, slots = rk.pool_entries(*arrays, [start], nodes, table, PAGE, overlap=True, device=device)
        assert entries[0, 6 - start :][: len(path)].tobytes() == in_tree.tobytes() and in_tree.any()
        assert slots[slots >= 0].tolist() == slot(table[0], np.arange(start // 4, 3)).tolist()


@pytest.mark.every_case
@pytest.mark.parametrize(("scored", "k"), [(True, 4), (True, 30), (False, 30), (False, 2)])
@pytest.mark.parametrize("is_chain", [False, True])
def test_a_node_chooses_among_its_texts_whole_groups(device, scored, k, is_chain):
    rng, prefixes, tree, nodes = np.random.default_rng(0), [14, 1, -1], tree_of(3), len(PARENTS)
    table, keys = paged(rng, prefixes, 128, "bfloat16")
    keys, q, weights = keys.round(), normal(rng, (3, nodes, 8, 128), "bfloat16").round(), np.ones((3, nodes, 8), "f")
    index = (q, weights) if scored else (None, None)
    slots, lasts = rk.select_tokens(
        *index, keys, table, prefixes, nodes if is_chain else tree, k, rate=4, device=device
    )
    for b, node in np.ndindex(lasts.shape):
        whole, path = prefixes[b] // 4, range(node + 1) if is_chain else path_to(node)
        ends = [one for position, one in enumerate(path, prefixes[b]) if position % 4 == 3]
        seen = [slot(table[b], i) for i in [*range(whole), *np.add(whole, range(len(ends)) if is_chain else ends)]]
        scores = [
            scored * (q[b, node].astype(float) @ keys[divmod(one, PAGE)].astype(float)).clip(0).sum() for one in seen
        ]
        wanted = [seen[i] for i in sorted(sorted(range(len(seen)), key=lambda i: -scores[i])[:k])]
        wanted *= prefixes[b] >= 0 and (is_chain or node < int(tree.sizes[b]))
        assert lasts[b, node] + 1 == len(wanted) and slots[b, node].tolist() == wanted + [-1] * (k - len(wanted))


@pytest.mark.parametrize(("dtype", "interleaved"), [("bfloat16", True), ("float16", False)])
def test_the_shared_head_is_normed_and_its_end_rotated(cuda, dtype, interleaved):
    rng, cache = np.random.default_rng(0), rk.empty((2, 4, 512), dtype).fill(7)
    x, weight, angles = normal(rng, (5, 512), dtype), normal(rng, (512,), "f"), normal(rng, (6, 32), "f")
    inputs = (x, weight, np.hstack([np.cos(angles), np.sin(angles)]), [5, 0, 1, 2, 3], [6, -1, 0, 3, 1])
    rk.store_shared_kv(*map(rk.to_device, inputs), cache, interleaved=interleaved)
    rk.store_shared_kv(*inputs, on_cpu := np.full(cache.shape, 7, dtype), interleaved=interleaved)
    wanted, x = np.full((8, 512), 7.0), x.astype(float)
    rows = x / np.sqrt((x**2).mean(1, keepdims=True)) * weight
    real, imaginary = (np.s_[:, 448::2], np.s_[:, 449::2]) if interleaved else (np.s_[:, 448:480], np.s_[:, 480:])
    turned = (rows[real] + 1j * rows[imaginary]) * np.exp(1j * angles[inputs[3]])
    rows[real], rows[imaginary] = turned.real, turned.imag
    wanted[[6, 0, 3, 1]] = rows[[0, 2, 3, 4]]
    for got in (cache.numpy(), on_cpu):
        np.testing.assert_allclose(got.astype(float).reshape(8, 512), wanted, rtol=2**-8, atol=1e-4)


def test_a_merge_is_the_attention_over_both_sets(device):
    rng = np.random.default_rng(0)
    scores, values = normal(rng, (3, 5, 2, 7), "f").astype(float) * 9, normal(rng, (2, 7, 520), "f")
    scores[0, 0, 0] = scores[0, 1] = -np.inf
    shares = np.exp(scores)
    with np.errstate(all="ignore"):
        o, lse = np.einsum("thsk,skd->sthd", shares, values), np.log(sums := shares.sum(3)).astype("f")
        wanted = np.nan_to_num(o.sum(0) / sums.sum(2)[..., None])
        o = np.nan_to_num(o / sums.transpose(2, 0, 1)[..., None]).astype("float16")
    got = rk.merge_attention(o[0], lse[..., 0].copy(), o[1], lse[..., 1].copy(), device=device)
    np.testing.assert_allclose(got.astype(float), wanted, atol=4e-3)


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((13, 2, 4, 3), marks=pytest.mark.exhaustive),
        pytest.param((9001, 64, 64, 2000), marks=pytest.mark.gpu),
    ],
)
def test_a_whole_layer_gives_a_node_the_bits_of_one_token_decoding(cuda, sizes):
    with rk.Stream() as stream:
        layer = Layer(stream, PARENTS, *sizes)
        in_tree, alone = layer.verify().numpy(), copy.copy(layer)
        alone.tree = alone.roots = rk.tree_from_parents(*[rk.to_device([[-1]])] * 2)
        alone.positions, alone.slots = layer.positions[:, :1], layer.slots[:, :1]
        for node in path_to(13):
            for name in ("q", "kv", "index_q", "index_weights"):
                setattr(alone, name, getattr(layer, name)[:, node : node + 1])
            alone.projected = {width: both[:, :, node : node + 1] for width, both in layer.projected.items()}
            assert alone.verify().numpy().tobytes() == in_tree[0, node].tobytes() and in_tree[0, node].any()
            alone.commit(rk.accept_tree(alone.tree, rk.to_device([[0]])))


def test_wrong_arguments_are_named():
    table, rows = paged(np.random.default_rng(0), [6], 32, "bfloat16")
    given = {"values": rows, "gates": rows, "bias": np.zeros((4, 32), "f"), "block_table": table, "prefix_lens": [6]}
    for change, message in [
        ({"bias": np.zeros((3, 32), "f")}, "the length of bias is 3"),
        ({"gates": rows[:1]}, "gates has shape"),
        ({"values": rows[..., :12]}, "values has shape"),
        ({"prefix_lens": [60]}, "give it more pages"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.pool_entries(**given | change, tree=2, entry_table=table, entry_page_size=PAGE)
    with pytest.raises(ValueError, match="rate is 3"):
        rk.select_tokens(None, None, rows, table, [6], 2, 4, rate=3)
    with pytest.raises(ValueError, match="q and weights"):
        rk.select_tokens(None, None, rows, table, [6], None, 4)
