"""Log-probabilities and sampling, one row at a time, in float64."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LEAST_TEMPERATURE = np.float32(1e-30)
"""Below it, a temperature counts as 0. cuda_src/logits/rows.cuh has the same value."""

_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


class Filter(NamedTuple):
    """One request's. As they stand here, all three are off."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def topk_log_probs(logits: Array, temperatures: Array, k: int) -> list[Array]:
    shape = (*logits.shape[:-1], k)
    log_probs, token_ids = np.full(shape, -np.inf, np.float32), np.empty(shape, np.int32)
    for at in np.ndindex(shape[:-1]):
        row, temperature = _clean(logits[at]), temperatures[at[0]]
        contenders = _contenders(row, k)
        best = token_ids[at] = contenders[np.argsort(-row[contenders], kind="stable")[:k]]
        if row[best[0]] == -np.inf:
            continue
        if temperature < LEAST_TEMPERATURE:
            log_probs[at][0] = 0
        else:
            log_probs[at] = _log_probs(row, temperature, best)
    return [log_probs, token_ids]


def token_log_probs(logits: Array, tokens: Array, temperatures: Array) -> Array:
    log_probs = np.full(tokens.shape, -np.inf, np.float32)
    for at in np.ndindex(tokens.shape):
        row, token, temperature = _clean(logits[at]), tokens[at], temperatures[at[0]]
        if not 0 <= token < len(row) or row[token] == -np.inf:
            continue
        if temperature >= LEAST_TEMPERATURE:
            log_probs[at] = _log_probs(row, temperature, token)
        elif row[token] == row.max():
            log_probs[at] = 0
    return log_probs


def sample_tokens(
    logits: Array, temperatures: Array, seeds: Array, positions: Array, filters: Sequence[Filter]
) -> Array:
    """The argmax of logits + temperature * Gumbel noise is a draw from softmax(logits / temperature)."""
    tokens = np.empty(logits.shape[:-1], np.int32)

    @functools.lru_cache(maxsize=64)  # a tree's nodes of one depth share their position
    def row_noise(request: int, position: int) -> Array:
        noise: Array = temperatures[request] * gumbel_noise(int(seeds[request]), position, logits.shape[-1])
        return noise

    for at in np.ndindex(tokens.shape):
        request, position = at[0], int(positions[at])
        row, temperature = _clean(logits[at]), temperatures[request]
        if temperature < LEAST_TEMPERATURE:
            tokens[at] = row.argmax()
        elif filters[request] == Filter():
            tokens[at] = (row + row_noise(request, position)).argmax()
        else:
            kept = kept_tokens(row, temperature, filters[request])
            if len(kept) < len(row) // 8:
                noise = temperature * _noise_of(int(seeds[request]), position, kept)
            else:
                noise = row_noise(request, position)[kept]
            tokens[at] = kept[(row[kept] + noise).argmax()]
    return tokens


def kept_tokens(row: Array, temperature: Any, rule: Filter) -> Array:
    """The ids that top-k, then top-p, then min-p leave. Each keeps all the tokens of one logit, or none."""
    if not np.isfinite(row.max()):
        return np.flatnonzero(row == row.max())
    kept = _contenders(row, rule.top_k) if 0 < rule.top_k < len(row) else np.arange(len(row))
    if rule.top_p < 1:
        descending = np.sort(row[kept])[::-1]
        running = np.exp(_scaled(descending, temperature)).cumsum()
        kept = kept[row[kept] >= descending[np.searchsorted(running, rule.top_p * running[-1])]]
    if rule.min_p > 0:
        kept = kept[_scaled(row[kept], temperature) >= np.log(rule.min_p)]
    return kept


def gumbel_noise(seed: int, position: int, vocab: int) -> Array:
    """Token t's comes from word t % 4 of Philox's block (t // 4, 0, position), keyed by the seed."""
    return _gumbel(_blocks(seed, position, np.arange(-(-vocab // 4))).T.ravel()[:vocab])


def _noise_of(seed: int, position: int, tokens: Array) -> Array:
    return _gumbel(_blocks(seed, position, tokens // 4)[tokens % 4, np.arange(len(tokens))])


def _blocks(seed: int, position: int, indices: Array) -> Array:
    counters = np.zeros((4, len(indices)), np.uint64)
    counters[0] = indices
    counters[2], counters[3] = _halves(position)
    return philox(counters, _halves(seed))


def _gumbel(words: Array) -> Array:
    noise: Array = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    return noise


def philox(counters: Array, key: tuple[int, int]) -> Array:
    """Philox4x32-10 of each column of `counters`, which holds 32-bit words as uint64."""
    (x, y, z, w), (key_x, key_y) = counters, key
    for _ in range(10):
        a, b = x * 0xD2511F53, z * 0xCD9E8D57
        x, y, z, w = (b >> _HALF) ^ y ^ key_x, b & _LOW, (a >> _HALF) ^ w ^ key_y, a & _LOW
        key_x, key_y = (key_x + 0x9E3779B9) % 2**32, (key_y + 0xBB67AE85) % 2**32
    return np.stack([x, y, z, w])


def _halves(number: int) -> tuple[int, int]:
    return number % 2**32, (number >> 32) % 2**32


def _clean(row: Array) -> Array:
    """As float32, which holds every type of logit exactly, and with -inf for NaN. It may be `row` itself."""
    with np.errstate(invalid="ignore"):
        row = row.astype(np.float32, copy=False)
        return np.where(np.isnan(row), -np.inf, row) if np.isnan(row.max()) else row


def _contenders(row: Array, k: int) -> Array:
    """The ids of the tokens that reach the k-th greatest logit."""
    width = len(row) // 32
    # k columns' maxima are k of the logits, so the k-th of them is a lower bound, and a 32nd of the work.
    maxima = row[: 32 * width].reshape(32, width).max(0) if k <= width else row
    likely = np.flatnonzero(row >= np.partition(maxima, -k)[-k])
    contenders: Array = likely[row[likely] >= np.partition(row[likely], -k)[-k]]
    return contenders


def _scaled(row: Array, temperature: Any) -> Array:
    """(logit - greatest) / temperature, in float64. Tokens at +inf share all the probability."""
    top = row.max()
    scaled: Array = np.where(row == top, 0.0, -np.inf) if top == np.inf else np.subtract(row, top, dtype=np.float64)
    scaled /= temperature
    return scaled


def _log_probs(row: Array, temperature: Any, tokens: Array) -> Array:
    scaled = _scaled(row, temperature)
    chosen = scaled[tokens]
    with np.errstate(over="ignore", under="ignore"):
        log_probs: Array = (chosen - np.log(np.exp(scaled, out=scaled).sum())).astype(np.float32)
    return log_probs
