"""The recycling drafter: its tree and its update, on a table taught by a made-up target."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import rtkernels as rk
from tools.benchmark.measure import Peers, Row, check, device_us, launch_floor_us

VOCAB, SLOTS, LENGTH = 4096, 1 << 17, 1024
CASES = ((1, 16), (1, 64), (1, 128), (1, 256), (8, 16), (64, 2), (64, 8), (64, 32))
"""Batch and nodes."""
FLUSH_ROWS = 512
"""Of 256 KiB each: more than twice what an H100's L2 holds."""


def rows(peers: Peers) -> Iterator[Row]:
    floor, weights = launch_floor_us(), rk.empty((FLUSH_ROWS, 1 << 16)).fill(0)
    texts = _texts(64)
    host = np.zeros((8, SLOTS, 8), np.int32)
    predictions = _predict(texts[:16], np.roll(texts[:16], 1, 1))
    rk.update_table_from_text(host, texts[:16], LENGTH - 64, *predictions, device="cpu")
    repeating = np.hstack([texts[:, : LENGTH - 31], texts[:, 100:132]])

    cold_us = partial(_cold_us, partial(rk.sample_tokens, weights, out=rk.sample_tokens(weights)))
    for batch, nodes in CASES:
        yield _step("new text", host, texts[:batch], nodes, floor, cold_us)
        if batch == 1 or nodes == 32:
            yield _step("a long repeat", host, repeating[:batch], nodes, floor, cold_us)
    yield _step("32k tokens of text", host, texts[:32].reshape(1, -1), 64, floor, cold_us)

    chunk = [texts[:1], LENGTH, *(array[:1, :256] for array in predictions)]
    table, expected = rk.to_device(host), host.copy()
    read = partial(rk.update_table_from_text, table, *(one if one is LENGTH else rk.to_device(one) for one in chunk))
    read()
    rk.update_table_from_text(expected, *chunk, device="cpu")
    check(np.array_equal(table.numpy(), expected), "update_table_from_text")
    yield Row("update_table_from_text", "256 tokens", cold_us(read), floor=floor, note=f"{device_us(read):.1f} warm")


@cache
def _target() -> tuple[Any, Any]:
    """For each token, eight log-probs and eight followers, which are drawn by Zipf's law."""
    rng = np.random.default_rng(0)
    followers = (VOCAB ** rng.random((VOCAB, 8))).astype(np.int32)
    return -np.sort(rng.exponential(3, (VOCAB, 8))).astype(np.float32), followers


def _predict(last: Any, before_last: Any) -> tuple[Any, Any]:
    """The target's top 8. The last token picks them, and the one before it their order."""
    log_probs, followers = _target()
    order = (np.arange(8) + (before_last[..., None] % 5 == 0)) % 8
    return log_probs[last], np.take_along_axis(followers[last], order, -1)


def _texts(batch: int) -> Any:
    """Mostly the target's first choice, with one token in three drawn afresh."""
    rng = np.random.default_rng(1)
    texts = (VOCAB ** rng.random((batch, LENGTH + 1))).astype(np.int32)
    for at in range(2, LENGTH + 1):
        choice = _predict(texts[:, at - 1], texts[:, at - 2])[1][:, 0]
        texts[:, at] = np.where(rng.random(batch) < 1 / 3, texts[:, at], choice)
    return texts


def _cold_us(flush: Callable[[], object], work: Callable[[], object]) -> float:
    """As in a step, where the model's weights have pushed the table and the kernels' code out of L2."""
    return device_us(lambda: (flush(), work()), 20) - device_us(flush, 20)


def _step(name: str, host: Any, texts: Any, nodes: int, floor: float, cold_us: Callable[..., float]) -> Row:
    length = texts.shape[1] - 1
    expected = rk.build_tree_from_table(host, texts, length, nodes - 1, device="cpu")
    before = np.where(expected.parents < 0, texts[:, [-2]], np.take_along_axis(expected.tokens, expected.parents, 1))
    predictions, updated = _predict(expected.tokens, before), host.copy()
    rk.update_table_from_tree(updated, texts, length, expected, *predictions, device="cpu")

    # The update has a table of its own, so that every call drafts the same tree.
    table, other, there, lengths = map(rk.to_device, (host, host, texts, np.full(len(texts), length, np.int32)))
    tree = rk.build_tree_from_table(table, there, lengths, nodes - 1)
    draft = partial(rk.build_tree_from_table, table, there, lengths, nodes - 1, out=tree)
    update = partial(rk.update_table_from_tree, other, there, lengths, tree, *map(rk.to_device, predictions))
    update()
    check(np.array_equal(tree.tokens, expected.tokens) and np.array_equal(tree.mask, expected.mask), "the tree")
    check(np.array_equal(other.numpy(), updated), "the updated table")

    times = [cold_us(draft), cold_us(update)]
    note = (
        f"tree {times[0]:.1f}, update {times[1]:.1f}; warm {device_us(draft):.1f} and {device_us(update):.1f}; "
        f"depth {expected.depths.max()}, {expected.sizes.mean():.0f} nodes used"
    )
    target = 60 if (len(texts), nodes, length) == (1, 64, LENGTH) else None
    case = f"batch {len(texts)}, {nodes} nodes, {name}"
    return Row("recycling: tree and update, cold L2", case, sum(times), "us", target, 2 * floor, note=note)
