import numpy as np
import pytest

import rtkernels as rk
from tests.ops.recycle.cases import (
    assert_same_tree,
    bare_tree,
    empty_table,
    paths,
    random_predictions,
    random_tree,
    taught,
)
from tests.support import late_copy

LAST_TOKEN = 3  # the kind of context that is the last token alone


def on_device(*arrays):
    return [rk.to_device(array) for array in arrays]


def entries(table, kind):
    """For each entry in use: how many predictions it has seen, and its tokens' probabilities."""
    return [
        (header & 255, {word & 0xFFFFF: round((word >> 20) / 4096, 2) for word in words if word})
        for header, *words in table[kind].view(np.uint32).tolist()
        if header
    ]


def learn_roots(table, roots, log_probs, token_ids, **options):
    """Each request is a lone root with one row of predictions."""
    texts = np.array(roots)[:, None]
    tree = bare_tree(texts, np.full_like(texts, -1), 1)
    rk.update_table_from_tree(
        table, texts, 0, tree, np.array(log_probs)[:, None], np.array(token_ids)[:, None], **options
    )


@pytest.mark.parametrize(
    ("batch", "nodes", "vocab", "slots", "k"),
    [(1, 1, 9, 64, 1), (2, 65, 9, 1024, 8), (3, 20, 500, 5, 12), (33, 33, 200, 999, 5)],
)
def test_the_kernels_make_the_references_tables(cuda, batch, nodes, vocab, slots, k):
    """Small vocabularies make rows share a context, and small tables make contexts share a slot."""
    rng = np.random.default_rng(batch)
    table, texts = taught(rng, batch, 70, vocab, slots)
    lengths, start = rng.integers(-1, 70, batch), rng.integers(-2, 40, batch)
    lengths[0], start[0] = 2, 0
    tree, predictions = random_tree(rng, batch, nodes, vocab), random_predictions(rng, (batch, nodes), vocab, k)
    temperature = rng.choice(np.float32([0, 0.7, 1, 3]), batch)
    there, *rest = on_device(table, texts, lengths)
    tree_there = bare_tree(*on_device(tree.tokens, tree.parents, tree.sizes))
    *predicted, start_there, temperature_there = on_device(*predictions, start, temperature)

    before = table.copy()
    rk.update_table_from_tree(table, texts, lengths, tree, *predictions, temperature=temperature, device="cpu")
    rk.update_table_from_tree(there, *rest, tree_there, *predicted, temperature=temperature_there)
    assert np.array_equal(there.numpy(), table) and not np.array_equal(table, before)

    before = table.copy()
    rk.update_table_from_text(table, texts, lengths, *predictions, start=start, temperature=0.9, device="cpu")
    rk.update_table_from_text(there, *rest, *predicted, start=start_there, temperature=0.9)
    assert np.array_equal(there.numpy(), table) and not np.array_equal(table, before)


def test_the_table_does_not_depend_on_the_shards(cuda, many_sms):
    rng = np.random.default_rng(0)
    texts, predictions = rng.integers(0, 30, 40), random_predictions(rng, (39,), 30)
    tables = {device: empty_table(50) for device in ("cpu", cuda)}
    for device, table in tables.items():
        rk.update_table_from_text(table, texts, 39, *predictions, device=device)
    assert np.array_equal(*tables.values())


@pytest.mark.parametrize(("temperature", "expected"), [(1.0, 0.8), (0.5, 0.94), (0.0, 0.94), (2.0, 0.67)])
def test_an_entry_is_the_distribution_at_the_requests_temperature(device, temperature, expected):
    table = empty_table()
    learn_roots(table, [5], [np.log([0.4, 0.1])], [[11, 12]], temperature=temperature, device=device)
    assert entries(table, LAST_TOKEN) == [(1, pytest.approx({11: expected, 12: 1 - expected}, abs=0.025))]


def test_rows_of_one_context_are_averaged_with_the_old_entry(device):
    table = empty_table()
    learn_roots(table, [5] * 4, [[0.0]] * 4, [[11], [12], [11], [11]], device=device)
    assert entries(table, LAST_TOKEN) == [(4, {11: 0.75, 12: 0.25})]
    learn_roots(table, [5] * 20, [[0.0]] * 20, [[13]] * 15 + [[14]] * 5, device=device)  # the first 15 count
    assert entries(table, LAST_TOKEN) == [(19, {13: 0.94, 11: 0.05, 12: 0.02})]


def test_a_slot_goes_to_the_first_row_and_forgets_its_old_context(device):
    table = empty_table(1)
    learn_roots(table, [4], [[0.0]], [[10]], device=device)
    learn_roots(table, [5, 6, 5], [[0.0]] * 3, [[11], [12], [13]], device=device)
    assert entries(table, LAST_TOKEN) == [(2, {11: 0.5, 13: 0.5})]


def test_a_text_teaches_what_followed_and_what_was_predicted(device):
    table = empty_table()
    rk.update_table_from_text(table, [1, 2, 3, 4], 2, [[0.0]] * 3, [[11], [12], [13]], start=1, device=device)
    assert entries(table, LAST_TOKEN) == [(1, {3: 0.81, 11: 0.19})]  # the root, 3, has nothing after it yet


def test_rejected_nodes_teach_their_own_paths_and_their_siblings(device):
    table, tree = empty_table(), rk.tree_from_parents([3, 10, 20, 30], [-1, 0, 0, 2], device="cpu")
    rk.update_table_from_tree(table, [1, 2, 3], 2, tree, [[0.0]] * 4, [[99], [11], [11], [31]], device=device)
    assert paths(rk.build_tree_from_table(table, [50, 20, 30], 2, 1, device=device))[1] == (31,)
    unseen = rk.build_tree_from_table(table, [1, 2, 3, 99], 3, 1, device=device)
    assert paths(unseen)[1] == (11,) and np.exp(unseen.scores[1]) > 0.5


def test_padding_and_bad_rows_teach_nothing(device):
    table, texts = empty_table(), [[1, 2]] * 4
    log_probs, token_ids = np.float32([0, np.nan, -np.inf, np.inf]).reshape(4, 1, 1), np.ones((4, 1, 1), int)
    tree = bare_tree([[2]] * 4, [[-1]] * 4, 1)
    rk.update_table_from_tree(table, texts, [-1, 1, 1, 1], tree, log_probs, token_ids, device=device)
    rk.update_table_from_text(table, texts, [-1, 1, 1, 1], log_probs, token_ids, device=device)
    rk.update_table_from_text(table, texts, 1, log_probs[:, :0], token_ids[:, :0], device=device)
    assert not table.any()


def test_bad_candidates_are_left_out(device):
    table = empty_table()
    learn_roots(table, [5], [[0, np.nan, 0, 0, 0, -np.inf]], [[2**20 - 1, 1, -2, 2**20, 4, 5]], device=device)
    assert entries(table, LAST_TOKEN) == [(1, {2**20 - 1: 0.5, 4: 0.5})]


def test_garbage_on_the_device_stays_in_bounds(cuda):
    rng = np.random.default_rng(1)
    table = rng.integers(-(2**31), 2**31, (8, 16, 8), np.int32)
    texts, predictions = rng.integers(-(2**31), 2**31, (4, 9)), random_predictions(rng, (4, 6), 20)
    tokens, parents = rng.integers(0, 9, (4, 6)), np.tile([7, 1, -5, 2**40, 6, 5], (4, 1))
    there, *rest = on_device(table, texts, np.array([8, 9, 2**32 + 3, -(2**63)]))
    tree = bare_tree(*on_device(tokens, parents, np.array([2**40, 6, 6, 6])))
    temperature, start = on_device(np.float32([np.nan, -1, 0, 0]), np.array([2**63 - 1, 0, 0, -(2**63)]))
    rk.update_table_from_tree(there, *rest, tree, *on_device(*predictions), temperature=temperature)
    rk.update_table_from_text(there, *rest, *on_device(*predictions), start=start)

    as_children = bare_tree(tokens[0], [-1, 0, 0, 0, 0, 0], 6)
    rk.update_table_from_tree(table, texts[0], 8, as_children, *(array[0] for array in predictions), device="cpu")
    assert np.array_equal(there.numpy(), table)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"table": empty_table(2).tolist()}, ValueError, "table is updated in place"),
        ({"log_probs": np.zeros((3, 2, 4))}, ValueError, r"log_probs has shape \[3, 2, 4\]; it should be \[2, n, K\]"),
        ({"log_probs": np.zeros((2, 2, 0))}, ValueError, "at least one candidate"),
        ({"token_ids": np.zeros((2, 2, 3), int)}, ValueError, "token_ids has shape"),
        ({"tree": bare_tree([[1]] * 2, [[-1]] * 2, 1)}, ValueError, "tree.tokens has shape"),
        ({"tree": bare_tree([[1, 2]] * 2, [[-1, 1]] * 2, 2)}, ValueError, r"tree.parents\[0, 1\] is 1"),
        ({"tree": None}, TypeError, "it should be a Tree"),
        ({"lengths": 3}, ValueError, "lengths is 3"),
        ({"temperature": [0.0, -1.0]}, ValueError, r"temperature\[1\] is -1"),
    ],
)
def test_wrong_calls(device, changes, error, message):
    table, tree = empty_table(2), bare_tree([[3, 4]] * 2, [[-1, 0]] * 2, 2)
    arguments = {"table": table, "texts": [[1, 2, 3]] * 2, "lengths": 2, "tree": tree}
    arguments |= {"log_probs": np.zeros((2, 2, 4)), "token_ids": np.zeros((2, 2, 4), int)}
    with pytest.raises(error, match=message):
        rk.update_table_from_tree(**arguments | changes, device=device)
    assert not table.any()


@pytest.mark.gpu(capability=(9, 0))
@pytest.mark.parametrize("first", range(3))
def test_inputs_that_arrive_late_are_seen(first):
    """Each kernel in turn follows a producer that lets it start early, and then the others follow it."""
    rng = np.random.default_rng(first)
    table, texts = taught(rng, 4, 40, 12, slots=64)
    tree = random_tree(rng, 4, 9, 12)
    inputs = [table, texts, np.int32([39, 5, -1, 20]), *random_predictions(rng, (4, 9), 12)]
    inputs += [tree.tokens, tree.parents, tree.sizes]

    def step(table, texts, lengths, log_probs, token_ids, *tree, out=None, **where):
        state = (table, texts, lengths)
        calls = [
            lambda: rk.build_tree_from_table(*state, 20, out=out, **where),
            lambda: rk.update_table_from_tree(*state, bare_tree(*tree), log_probs, token_ids, **where),
            lambda: rk.update_table_from_text(*state, log_probs, token_ids, **where),
        ]
        return [call() for call in calls[first:] + calls[:first]][-first]

    real = rk.to_device(np.concatenate([array.view(np.int32).ravel() for array in inputs]))
    late = rk.empty(real.shape, np.int32).fill(0)
    ends = np.cumsum([array.size for array in inputs]).tolist()
    views = [late[end - a.size : end].view(a.dtype).reshape(a.shape) for a, end in zip(inputs, ends, strict=True)]
    with rk.Stream():
        out = step(*views)
        for _ in range(2):  # the first round loads the producer
            late.fill(0)
            late_copy(real, late, ms=5)
            step(*views, out=out)
    assert_same_tree(out, step(*inputs, device="cpu"))
    assert np.array_equal(views[0].numpy(), table)
