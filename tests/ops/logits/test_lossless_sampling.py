"""Sampling the target at every node and then walking the tree emits the target's own distribution.

The target is a Markov chain: its logits depend on the last token. The drafter's logits are unrelated to it.
"""

import numpy as np
import pytest

import rtkernels as rk
from tests.ops.logits_cases import assert_follows, host, softmax

VOCAB, TEMPERATURE, BUDGET = 4, 0.8, 6
RNG = np.random.default_rng(0)
TARGET = RNG.standard_normal((VOCAB, VOCAB)).astype("bfloat16")
DRAFT = RNG.standard_normal((3, VOCAB)).astype("bfloat16")


def decode(batch, length):
    """Each request's first `length` tokens after token 0, with every step a replay of one graph."""
    seeds, roots = rk.to_device(np.arange(batch)), rk.to_device(np.zeros(batch, np.int32))
    draft = rk.to_device(np.tile(DRAFT, (batch, 1, 1)))
    logits, positions = rk.empty((batch, BUDGET + 1, VOCAB), "bfloat16"), rk.empty((batch, BUDGET + 1), np.int32)
    tree = rk.build_tree_from_logits(draft, BUDGET, root_tokens=roots)
    shape = tree.numpy()
    with rk.capture() as graph:
        sampled = rk.sample_tokens(logits, temperature=TEMPERATURE, seeds=seeds, positions=positions)
        accepted = rk.accept_tree(tree, sampled)

    emitted, lengths, steps = np.zeros((batch, length + 4), np.int32), np.zeros(batch, np.int32), 0
    tokens = shape.tokens.copy()
    while (live := np.flatnonzero(lengths < length)).size:
        logits.copy_from(TARGET[tokens])
        positions.copy_from(lengths[:, None] + shape.depths)
        graph.replay()
        step, steps = accepted.numpy(), steps + live.size
        emitted[live[:, None], lengths[live, None] + np.arange(4)] = step.tokens[live]
        lengths[live] += step.counts[live]
        tokens[:, 0] = step.last_tokens
    assert lengths.sum() > 1.3 * steps, "too few draft tokens were accepted to test anything"
    return emitted[:, :length]


@pytest.mark.parametrize(("batch", "length"), [(16, 64), pytest.param(8000, 128, marks=pytest.mark.gpu)])
def test_emitted_tokens_follow_the_target_across_replays(cuda, batch, length):
    emitted = decode(batch, length)
    before = np.pad(emitted, ((0, 0), (2, 0)))
    for last, probabilities in enumerate(softmax(TARGET, TEMPERATURE)):
        follows = before[:, 1:-1] == last
        assert_follows(emitted[follows], probabilities)
        for earlier in range(VOCAB):  # noise that was used twice would tie a token to more than the last
            assert_follows(emitted[follows & (before[:, :-2] == earlier)], probabilities)


def test_the_tree_emits_what_sampling_one_token_at_a_time_would(cuda):
    emitted, last = decode(8, 20), np.zeros(8, np.int32)
    for position in range(20):
        noise = {"temperature": TEMPERATURE, "seeds": np.arange(8), "positions": position}
        last = host(rk.sample_tokens(TARGET[last], **noise, device=cuda))
        np.testing.assert_array_equal(emitted[:, position], last)
