import numpy as np
import pytest

import rtkernels as rk
from tests.ops.logits_cases import DTYPES, host, normal

INF, NAN = np.inf, np.nan
ALL = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7}


def random_case(vocab, nodes, length, dtype="float32", batch=3):
    """Logits, a tree, texts and their lengths. Ids are few, so they repeat; the last request has unused nodes."""
    rng = np.random.default_rng(vocab)
    ids = np.append(rng.integers(0, vocab, 20 + length // 4), [0, vocab - 1])
    parents = (rng.random((batch, nodes)) * np.arange(nodes)).astype(int) - (np.arange(nodes) == 0)
    sizes = [nodes] * (batch - 1) + [(nodes + 1) // 2]
    tree = rk.tree_from_parents(rng.choice(ids, (batch, nodes)), parents, sizes=sizes, device="cpu")
    lens = np.append(length, rng.integers(0, length + 1, batch - 1))
    return normal(rng, (batch, nodes, vocab), dtype), tree, rng.choice(ids, (batch, length)).astype(np.int32), lens


def histories(tree, tokens, lens):
    for request, size in enumerate(tree.sizes):
        for node in range(size):
            path = [node]
            while path[0] > 0:
                path.insert(0, tree.parents[request, path[0]])
            yield (request, node), [*tokens[request, : lens[request]], *tree.tokens[request, path]]


def on_device(tree):
    return rk.tree_from_parents(*map(rk.to_device, (tree.tokens, tree.parents)), sizes=rk.to_device(tree.sizes))


def test_by_hand(device):
    """The prompt is 0 1, whose last token is the root. Then one branch has 2 2, and the other 0."""
    tree = rk.tree_from_parents([1, 2, 2, 0], [-1, 0, 1, 0], device="cpu")
    logits = np.tile(np.float32([8, -8, 4, 3]), (4, 1))
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 1}
    rk.penalize_logits(logits, tree, [0, 3, 3], 1, **penalties, prompt_lens=2, device=device)
    assert logits.tolist() == [[4, -16, 4, 3], [4, -16, 0.5, 3], [4, -16, -0.5, 3], [2.5, -16, 4, 3]]


@pytest.mark.parametrize("penalty", [1.1, 0.83])
def test_repetition_equals_transformers_bit_for_bit(device, penalty):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    logits, tree, tokens, lens = random_case(9001, 6, 200)
    expected, processor = logits.copy(), transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for at, history in histories(tree, tokens, lens):
        expected[at] = processor(torch.tensor([history], dtype=torch.long), torch.tensor(logits[at][None]))[0]
    rk.penalize_logits(logits, tree, tokens, lens, repetition_penalty=penalty, prompt_lens=50, device=device)
    assert logits.tobytes() == expected.tobytes()


def test_presence_and_frequency_count_from_the_prompts_end(device):
    logits, tree, tokens, lens = random_case(50, 9, 40)
    expected, prompt_lens = logits.copy(), [15, lens[1] + 1, 0]
    presence, frequency = np.float32([0.5, -1, 0]), np.float32([0.1, 0.3, 2])
    for at, history in histories(tree, tokens, lens):
        counts = np.bincount(history[prompt_lens[at[0]] :], minlength=50)
        expected[at] -= frequency[at[0]] * counts + presence[at[0]] * (counts > 0)
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    rk.penalize_logits(logits, tree, tokens, lens, **penalties, prompt_lens=prompt_lens, device=device)
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("vocab", "nodes", "length"),
    [(1, 1, 1), (70, 35, 0), (17001, 3, 2500), pytest.param(163840, 65, 20000, marks=pytest.mark.gpu)],
)
def test_a_strided_view_equals_the_reference(cuda, dtype, vocab, nodes, length):
    logits, tree, tokens, lens = random_case(vocab, nodes, length, dtype)
    logits[..., 0], logits[..., -1] = -INF, -0.0
    padded = np.pad(logits, ((0, 0), (0, 0), (3, 2)), constant_values=1)
    there, prompt_lens = rk.to_device(padded), lens // 2
    arrays = map(rk.to_device, (tokens, lens))
    rk.penalize_logits(there[..., 3:-2], on_device(tree), *arrays, **ALL, prompt_lens=rk.to_device(prompt_lens))
    rk.penalize_logits(padded[..., 3:-2], tree, tokens, lens, **ALL, prompt_lens=prompt_lens, device="cpu")
    assert host(there).tobytes() == padded.tobytes()


def test_padding_requests_unused_nodes_and_unknown_ids_change_nothing(device):
    tree = rk.tree_from_parents([[1, 2, 3]] * 2, [[-1, 0, 1]] * 2, sizes=[3, 2], device="cpu")
    logits = np.ones((2, 3, 4), np.float32)
    rk.penalize_logits(logits, tree, [[0, 0, 0], [-1, 4, 2**31 - 1]], [-1, 3], repetition_penalty=2, device=device)
    assert np.argwhere(logits != 1).tolist() == [[1, 0, 1], [1, 1, 1], [1, 1, 2]]


def test_bad_values_on_the_device_are_off_or_cut_short(cuda):
    logits, tree, tokens, _ = random_case(30, 4, 10, batch=4)
    there = rk.to_device(logits)
    rk.penalize_logits(
        *(there, on_device(tree), rk.to_device(tokens), 2**40),
        repetition_penalty=rk.to_device([NAN, 0, INF, 2], np.float32),
        presence_penalty=rk.to_device([NAN, INF, -INF, 0], np.float32),
    )
    rk.penalize_logits(logits, tree, tokens, 10, repetition_penalty=[1, 1, 1, 2], device="cpu")
    np.testing.assert_array_equal(host(there), logits)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": np.zeros((3, 5, 30), np.float32)}, ValueError, r"tree.tokens has shape \[3, 4\]"),
        ({"logits": np.zeros((3, 4, 30))}, TypeError, "logits is float64"),
        ({"tokens": np.zeros((2, 10), int)}, ValueError, r"tokens has shape \[2, 10\]; it should be \[3, 10\]"),
        ({"prefix_lens": [0, 11, 0]}, ValueError, r"prefix_lens\[1\] is 11; it should be at most 10"),
        ({"prompt_lens": [0, 0, -1]}, ValueError, r"prompt_lens\[2\] is -1"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty is 0"),
        ({"repetition_penalty": [1, -1, 1]}, ValueError, r"repetition_penalty\[1\] is -1"),
        ({"presence_penalty": NAN}, ValueError, "presence_penalty is nan"),
        ({"frequency_penalty": [0, 1]}, ValueError, r"frequency_penalty has shape \[2\]"),
        ({"tree": None}, TypeError, "tree is"),
    ],
)
def test_bad_arguments_are_named(device, arguments, error, message):
    good = dict(zip(("logits", "tree", "tokens", "prefix_lens"), random_case(30, 4, 10), strict=True))
    with pytest.raises(error, match=message):
        rk.penalize_logits(**{**good, **arguments}, device=device)
