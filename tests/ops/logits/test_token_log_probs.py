import numpy as np
import pytest

import rtkernels as rk
from tests.ops.logits_cases import DTYPES, fenced, garbage_workspace, hard_rows, host, normal, softmax

INF, NAN = np.inf, np.nan


def test_by_hand(device):
    logits = [np.log([0.5, 0.2, 0.3]) + 7, [0, NAN, 0], [0, NAN, 0], [INF, 5, INF], [-INF] * 3, [1, 2, 3]]
    log_probs = rk.token_log_probs(logits, [2, 0, 1, 2, 0, -1], device=device)
    assert log_probs.dtype == np.float32
    np.testing.assert_allclose(np.exp(log_probs), [0.3, 0.5, 0, 0.5, 0, 0], rtol=1e-5)


def test_at_temperature_0_the_greatest_logits_are_certain(device):
    assert rk.token_log_probs([[1, 3, 3]] * 3, [0, 1, 2], temperature=0, device=device).tolist() == [-INF, 0, 0]


@pytest.mark.parametrize("shape", [(40,), (3, 40), (3, 2, 40), (3, 2, 2, 40), (3, 0, 40)])
def test_any_outer_axes_equal_log_softmax(device, shape):
    rng = np.random.default_rng(0)
    logits, tokens = normal(rng, shape), rng.integers(0, 40, shape[:-1])
    expected = np.take_along_axis(np.log(softmax(logits, 0.5)), tokens[..., None], -1)[..., 0]
    actual = rk.token_log_probs(logits, tokens, temperature=0.5, device=device)
    np.testing.assert_allclose(actual, expected.astype(np.float32), rtol=1e-6, atol=3e-6, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab", [1, 1018, 40001, pytest.param(163840, marks=pytest.mark.gpu)])
def test_hard_rows_equal_the_reference(cuda, vocab, dtype):
    rng = np.random.default_rng(vocab)
    logits, temperature = np.stack([hard_rows(rng, vocab, dtype) for _ in range(2)]), np.float32([0.7, 2])
    tokens = np.stack([rk.sample_tokens(logits[0], device="cpu"), rng.integers(0, vocab, logits.shape[1], np.int32)])
    call = {"logits": fenced(logits), "tokens": rk.to_device(tokens), "temperature": rk.to_device(temperature)}
    workspace = garbage_workspace(lambda workspace: rk.token_log_probs(**call, workspace=workspace))
    expected = rk.token_log_probs(logits, tokens, temperature=temperature, device="cpu")
    actual = host(rk.token_log_probs(**call, workspace=workspace))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=3e-6, equal_nan=False)


def test_ids_outside_the_vocabulary_are_impossible_on_the_device(cuda):
    log_probs = rk.token_log_probs(fenced(np.zeros((3, 5), np.float32)), rk.to_device([5, -3, 2**32 + 1], np.int64))
    assert host(log_probs).tolist() == [-INF] * 3


@pytest.mark.parametrize(
    ("tokens", "error", "message"),
    [
        ([1, 2, 3], ValueError, r"tokens has shape \[3\]; it should be \[2\]"),
        ([1, 9], ValueError, r"tokens\[1\] is 9; it should be below 9"),
        ([0.5, 1], TypeError, "tokens is float64"),
    ],
)
def test_bad_tokens_are_named(device, tokens, error, message):
    with pytest.raises(error, match=message):
        rk.token_log_probs(np.zeros((2, 9)), tokens, device=device)
