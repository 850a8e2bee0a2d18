import numpy as np
import pytest

import rtkernels as rk
from rtkernels.reference.logits import gumbel_noise, philox
from tests.ops.logits_cases import DTYPES, assert_follows, fenced, garbage_workspace, hard_rows, host, normal, softmax

gpu = pytest.mark.gpu
INF, NAN = np.inf, np.nan


def argmax(logits):
    wide = logits.astype(np.float32)
    return np.where(np.isnan(wide), -INF, wide).argmax(-1)


def test_argmax_by_hand(device):
    logits = [[1, 7, 7, 2], [NAN, -INF, -5, NAN], [NAN] * 4, [-0.0, 0.0, -1, 0.0], [1, INF, 2, INF]]
    tokens = rk.sample_tokens(logits, device=device)
    assert tokens.dtype == np.int32 and tokens.tolist() == [1, 2, 0, 0, 1]
    assert rk.sample_tokens([3, 9, 1], device=device)[()] == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "vocab", [1, 7, 1017, 1018, 40001, *(pytest.param(vocab, marks=gpu) for vocab in (50257, 163840, 1_000_003))]
)
def test_argmax_of_hard_rows(cuda, vocab, dtype):
    logits = hard_rows(np.random.default_rng(vocab), vocab, dtype)
    np.testing.assert_array_equal(host(rk.sample_tokens(fenced(logits))), argmax(logits))


@gpu
@pytest.mark.parametrize(("rows", "vocab"), [(1, 50257), (600, 50257), (600, 4001), (70000, 9)])
def test_argmax_of_few_and_many_rows(rows, vocab):
    logits = np.resize(hard_rows(np.random.default_rng(rows), vocab, "bfloat16"), (rows, vocab))
    np.testing.assert_array_equal(host(rk.sample_tokens(rk.to_device(logits))), argmax(logits))


def test_argmax_finds_a_winner_anywhere_near_the_ends(cuda):
    for vocab in (17, 33, 47):
        assert host(rk.sample_tokens(fenced(np.eye(vocab, dtype="bfloat16")))).tolist() == list(range(vocab))


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, (0, 0), "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([2**32 - 1] * 4, (2**32 - 1,) * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    ],
)
def test_philox_gives_the_published_answers(counter, key, expected):
    assert " ".join(f"{word:08x}" for word in philox(np.array(counter, np.uint64)[:, None], key).ravel()) == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 5, 2501, *(pytest.param(vocab, marks=gpu) for vocab in (50257, 163840))])
def test_draws_equal_the_references_but_for_near_ties(cuda, vocab, dtype):
    rng = np.random.default_rng(vocab)
    logits = np.stack([hard_rows(rng, vocab, dtype) for _ in range(3)])
    noise = {
        "temperature": np.float32([0.7, 0, 30]),
        "seeds": np.array([2**64 - 5, 1, 2**40 + 3], np.uint64),
        "positions": rng.integers(0, 2**40, logits.shape[:-1]),
    }
    expected = rk.sample_tokens(logits, **noise, device="cpu")
    there = {name: rk.to_device(array) for name, array in noise.items()}
    for view in (fenced(logits), rk.to_device(logits)):
        workspace = garbage_workspace(lambda workspace, view=view: rk.sample_tokens(view, **there, workspace=workspace))
        actual = host(rk.sample_tokens(view, **there, workspace=workspace))
        for request, row in np.argwhere(actual != expected):
            assert noise["temperature"][request] > 0
            gumbel = gumbel_noise(int(noise["seeds"][request]), int(noise["positions"][request, row]), vocab)
            scores = logits[request, row].astype(np.float64) / noise["temperature"][request] + gumbel
            assert scores[actual[request, row]] == pytest.approx(scores[expected[request, row]], rel=1e-6, abs=1e-4)


def test_noise_follows_seed_and_position_not_the_place_in_the_batch(device):
    logits, positions = np.zeros((2, 3, 999)), np.array([[5, 6, 5], [5, 6, 7]])

    def draw(**noise):
        return rk.sample_tokens(logits, temperature=1, **noise, device=device)

    same, apart = draw(seeds=[0, 0], positions=positions), draw(seeds=[0, 2**63], positions=positions)
    assert same[0, 0] == same[0, 2] == same[1, 0] and same[0, 1] == same[1, 1] and len(np.unique(same)) == 3
    assert (apart[0] == same[0]).all() and (apart[1] != same[1]).all()
    assert (draw(seeds=0, positions=6) == same[0, 1]).all()
    assert (draw(seeds=2**64 - 1) == draw(seeds=[-1, -1], positions=np.arange(6).reshape(2, 3))).all()


@pytest.mark.parametrize("shape", [(40,), (3, 40), (3, 2, 40), (3, 2, 2, 40), (3, 0, 40), (0, 40)])
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_any_outer_axes_with_int32_seeds_and_a_strided_out(cuda, shape, temperature):
    rng = np.random.default_rng(0)
    logits, seeds = normal(rng, shape), rng.integers(-9, 9, shape[:-1][:1], np.int32)
    positions = rng.integers(0, 99, shape[:-1], np.int32)
    noise = {"temperature": temperature, "seeds": rk.to_device(seeds), "positions": rk.to_device(positions)}
    out = rk.empty((2 * shape[0], *shape[1:-1]), np.int32).fill(-1)
    out = out[::2] if len(shape) > 1 else out[0]
    assert rk.sample_tokens(rk.to_device(logits), **noise, out=out) is out
    expected = rk.sample_tokens(logits, temperature=temperature, seeds=seeds, positions=positions, device="cpu")
    np.testing.assert_array_equal(host(out), expected, strict=True)


def test_bad_temperatures_on_the_device_mean_argmax(cuda):
    logits = normal(np.random.default_rng(1), (4, 100))
    temperature = rk.to_device([NAN, -1, 1e-40, 1e-20], np.float32)
    assert (host(rk.sample_tokens(rk.to_device(logits), temperature=temperature, seeds=1)) == argmax(logits)).all()


@pytest.mark.parametrize("varies", ["seeds", "positions"])
def test_draws_follow_the_softmax(device, varies):
    row = np.float32([0, 1, -INF, 2, 0.5, NAN, -1, 2, 1.5])
    noise = {"seeds": 3, "positions": 3, varies: np.arange(1500)}
    tokens = rk.sample_tokens(np.tile(row, (1500, 1)), temperature=0.8, **noise, device=device)
    assert_follows(tokens, softmax(np.nan_to_num(row, nan=-INF, neginf=-INF), 0.8))


@gpu
@pytest.mark.parametrize(("vocab", "scale"), [(16, 1), (4001, 1), (163840, 1), (32768, 0)])
def test_a_million_draws_follow_the_softmax(vocab, scale):
    row = normal(np.random.default_rng(vocab), vocab, np.float32) * scale
    logits, workspace = rk.to_device(np.tile(row.astype("bfloat16"), (500, 1))), rk.Workspace()
    tokens = rk.empty((2000, 500), np.int32)
    for seed in range(2000):
        rk.sample_tokens(logits, temperature=1.25, seeds=seed, out=tokens[seed], workspace=workspace)
    assert_follows(host(tokens), softmax(row.astype("bfloat16"), 1.25))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"seeds": None}, ValueError, "seeds is None, but temperature is 1.0"),
        ({"seeds": None, "temperature": [0, 1]}, ValueError, "seeds is None, but temperature is an array"),
        ({"seeds": [1, 2, 3]}, ValueError, r"seeds has shape \[3\]; it should be \[2\]"),
        ({"seeds": [0.5, 1]}, TypeError, "seeds is float64; it should hold integers"),
        ({"seeds": 2**64}, ValueError, "seeds is 18446744073709551616"),
        ({"positions": [1, 2]}, ValueError, r"positions has shape \[2\]; it should be \[2, 3\]"),
        ({"temperature": [1, -2]}, ValueError, r"temperature\[1\] is -2"),
        ({"out": np.zeros((1, 3), np.int32)}, ValueError, r"out.tokens has shape \[1, 3\]"),
    ],
)
def test_bad_arguments_are_named(device, arguments, error, message):
    with pytest.raises(error, match=message):
        rk.sample_tokens(np.zeros((2, 3, 9)), **{"temperature": 1, "seeds": [1, 2], **arguments}, device=device)
