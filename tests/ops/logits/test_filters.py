"""Top-k, top-p and min-p in sample_tokens."""

import functools

import numpy as np
import pytest

import rtkernels as rk
from rtkernels.reference.logits import philox
from tests.ops.logits_cases import DTYPES, assert_follows, fenced, garbage_workspace, hard_rows, host, normal, softmax

gpu = pytest.mark.gpu
INF, NAN = np.inf, np.nan
FILTERS = [{"top_k": 6}, {"top_p": 0.8}, {"min_p": 0.15}, {"top_k": 12, "top_p": 0.9, "min_p": 0.05}]


def transformers_probabilities(row, temperature, top_k=None, top_p=None, min_p=None):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    scores = torch.from_numpy(row.astype(np.float64))[None]
    warpers = {"Temperature": temperature, "TopK": top_k, "TopP": top_p, "MinP": min_p}
    for name, value in warpers.items():
        if value is not None:
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    return scores.softmax(-1)[0].numpy()


def drawn(row, device, **filters):
    """The tokens that 60 draws reach."""
    return set(rk.sample_tokens(np.tile(row, (60, 1)), temperature=1, seeds=5, **filters, device=device).tolist())


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"top_k": 1}, {3}),
        ({"top_k": 2}, {3, 0, 4}),
        ({"top_k": 99}, {3, 0, 4, 1}),
        ({"top_p": 0}, {3}),
        ({"top_p": 0.39}, {3}),
        ({"top_p": 0.41}, {3, 0, 4}),
        ({"top_p": 0.86}, {3, 0, 4, 1}),
        ({"min_p": 1}, {3}),
        ({"min_p": 0.5}, {3, 0, 4}),
        ({"top_k": 3, "top_p": 0.45}, {3}),  # token 3 has 0.47 of what top-k leaves
        ({"top_p": 0.45, "min_p": 0.5}, {3, 0, 4}),  # and min-p comes too late to change the shares
    ],
)
def test_by_hand_with_a_tie(device, filters, expected):
    row = np.append(np.log([0.225, 0.15, NAN, 0.4, 0.225]), -INF)
    assert drawn(row, device, **filters) == expected


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_transformers_processors(device, filters):
    row = normal(np.random.default_rng(2), 50, np.float32) / 3
    expected = transformers_probabilities(row, 0.7, **filters)
    assert 3 < np.count_nonzero(expected) < 25
    rows = np.broadcast_to(row, (400, 50))
    assert_follows(rk.sample_tokens(rows, temperature=0.7, seeds=1, **filters, device=device), expected)


@gpu
@pytest.mark.parametrize("filters", [*FILTERS, {"top_k": 3000, "top_p": 0.95}], ids=str)
def test_many_draws_from_a_large_vocabulary_follow_transformers_processors(filters):
    row = normal(np.random.default_rng(3), 50257, np.float32) / 2
    logits, tokens = rk.to_device(np.tile(row, (200, 1))), rk.empty((1000, 200), np.int32)
    for seed in range(1000):
        rk.sample_tokens(logits, temperature=0.7, seeds=seed, **filters, out=tokens[seed])
    assert_follows(host(tokens), transformers_probabilities(row, 0.7, **filters))


@functools.cache
def lucky_positions(quad):
    """For each of four tokens, the position among a million at which seed 0 gives it the most noise."""
    counters = np.zeros((4, 1 << 20), np.uint64)
    counters[0], counters[2] = quad, np.arange(1 << 20)
    return philox(counters, (0, 0)).argmin(-1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("vocab", "scale", "rank"), [(5001, 1, 20), (5001, 0.1, 4000), (40001, 0.3, 1500), (163840, 0.7, 900)]
)
def test_the_cut_falls_exactly_between_two_tokens(device, dtype, vocab, scale, rank):
    """Tokens 1 and 2 are the last that should stay and the first that should go. Each gets noise enough to win."""
    row = (normal(np.random.default_rng(vocab), vocab, np.float32) * scale).astype(dtype)
    descending = np.sort(row.astype(np.float64))[::-1]
    count = np.count_nonzero(descending >= descending[rank])
    for token, logit in ((1, descending[count - 1]), (2, descending[count])):
        other = 3 + np.argmax(row[3:].astype(np.float64) == logit)
        row[[token, other]] = row[[other, token]]

    def share(top_k):
        return softmax(descending[:top_k], 0.8).cumsum()[count - 2 : count].mean()

    def draw(**filters):
        noise = {"temperature": 0.8, "seeds": 0, "positions": lucky_positions(0)[1:3]}
        return rk.sample_tokens(np.stack([row, row]), **noise, **filters, device=device).tolist()

    assert draw() == [1, 2]
    wider = np.count_nonzero(descending >= descending[count + 100])
    min_p = np.exp((descending[count - 1 : count + 1].mean() - descending[0]) / 0.8)
    for filters in (
        {"top_k": rank + 1},
        {"top_p": share(vocab)},
        {"top_k": wider, "top_p": share(wider)},
        {"min_p": min_p},
    ):
        first, second = draw(**filters)
        assert first == 1 and float(row[second]) >= float(row[1]), filters


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 5, 2501, *(pytest.param(vocab, marks=gpu) for vocab in (50257, 163840))])
def test_each_request_has_its_own_filters_on_hard_rows(cuda, vocab, dtype):
    requests = [(0.7, 20, 0.9, 0), (0, 3, 0.5, 0.1), (2, 0, 1, 0), (1, 0, 0.73, 0), (30, 1500, 1, 0), (1, 0, 0.9, 0.1)]
    temperature, top_k, top_p, min_p = np.float32(requests).T.copy()
    settings = {"temperature": temperature, "top_k": top_k.astype(np.int64), "top_p": top_p, "min_p": min_p}
    settings["seeds"] = np.arange(len(requests))
    rng = np.random.default_rng(vocab)
    logits = np.stack([hard_rows(rng, vocab, dtype) for _ in requests])
    view, there = fenced(logits), {name: rk.to_device(array) for name, array in settings.items()}
    workspace = garbage_workspace(lambda workspace: rk.sample_tokens(view, **there, workspace=workspace))
    actual = host(rk.sample_tokens(view, **there, workspace=workspace))
    expected = rk.sample_tokens(logits, **settings, device="cpu")
    # In row 7 the noise may round away, in float32 and in float64 alike, but not for the same tokens.
    np.testing.assert_array_equal(np.delete(actual, 7, 1), np.delete(expected, 7, 1))
    assert (np.take_along_axis(logits[:, 7], actual[:, 7:8], 1).astype(np.float32) > -INF).all()
    plain = host(rk.sample_tokens(view, temperature=there["temperature"], seeds=there["seeds"]))
    np.testing.assert_array_equal(actual[1:3], plain[1:3])


def test_a_draw_that_a_filter_keeps_is_the_unfiltered_one(device):
    logits = normal(np.random.default_rng(4), (40, 300))
    plain, filtered = (
        rk.sample_tokens(logits, temperature=1.5, seeds=9, top_k=top_k, device=device) for top_k in (None, 10)
    )
    wide = logits.astype(np.float32)
    kept = wide[np.arange(40), plain] >= np.sort(wide)[:, -10]
    assert 5 < kept.sum() < 35 and ((plain == filtered) == kept).all()


def test_a_graph_rereads_the_filters(cuda):
    logits = normal(np.random.default_rng(5), (2, 8, 100), np.float32)
    top_k, top_p = rk.to_device(np.int32([1, 0])), rk.to_device(np.float32([1, 1]))
    there = rk.to_device(logits)
    with rk.capture() as graph:
        tokens = rk.sample_tokens(there, temperature=9, seeds=3, top_k=top_k, top_p=top_p)
    graph.replay()
    assert (host(tokens) == logits.argmax(-1)).all(-1).tolist() == [True, False]
    top_k.fill(0), top_p.copy_from(np.float32([1, 0]))
    graph.replay()
    assert (host(tokens) == logits.argmax(-1)).all(-1).tolist() == [False, True]


def test_bad_filters_on_the_device_are_off_or_clamped(cuda):
    logits = normal(np.random.default_rng(6), (5, 4, 100), np.float32)
    filters = {
        "top_k": rk.to_device([-1, 2**40 + 1, 0, 0, 0], np.int64),
        "top_p": rk.to_device([NAN, 7, INF, -1, 1], np.float32),
        "min_p": rk.to_device([NAN, -1, -INF, 0, 7], np.float32),
    }
    tokens, plain = (host(rk.sample_tokens(rk.to_device(logits), temperature=9, seeds=1, **f)) for f in (filters, {}))
    assert (tokens[:3] == plain[:3]).all() and (tokens[3:] == logits[3:].argmax(-1)).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 0.5}, TypeError, "top_k is"),
        ({"top_k": [3, -1]}, ValueError, r"top_k\[1\] is -1"),
        ({"top_k": [1, 2, 3]}, ValueError, r"top_k has shape \[3\]; it should be \[2\]"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5; it should be from 0 to 1"),
        ({"top_p": "0.9"}, TypeError, "top_p is '0.9'"),
        ({"top_p": [0.5, NAN]}, ValueError, r"top_p\[1\] is nan"),
        ({"min_p": -0.1}, ValueError, "min_p is -0.1"),
        ({"min_p": [2, 0]}, ValueError, r"min_p\[0\] is 2"),
    ],
)
def test_bad_filters_are_named(device, arguments, error, message):
    with pytest.raises(error, match=message):
        rk.sample_tokens(np.zeros((2, 3, 9)), temperature=1, seeds=[1, 2], **arguments, device=device)
