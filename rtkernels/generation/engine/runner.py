"""Launching a batch's passes, in a few fixed shapes so that a few graphs serve every call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.generation.engine.batch import Batch, Emitted, Verified
from rtkernels.generation.engine.budgets import FixedBudget
from rtkernels.generation.engine.graphs import Eager
from rtkernels.generation.state.passes import SHORT_CHUNK
from rtkernels.ops.attention.config import FAR_FROM
from rtkernels.ops.layers.base import PIECE

CHUNK = 2048
"""The most tokens of a prompt in one pass."""

_COUNTS = (32, 64, *range(128, 1025, 128), *range(1280, CHUNK + 1, 256))
_MIDDLING_WIDTH = 8192
_PREPARED_SIZES, _PREPARED_NODES = (32, 16, 8, 4, 2, 1), 512

Outcome = Callable[[], tuple[list[list[int]], Sequence[list[float] | None]]]
"""Waits for a pass, and gives each row's tokens and log-probs."""


def padded_count(tokens: int) -> int:
    return next(count for count in _COUNTS if count >= tokens)


def padded_size(rows: int) -> int:
    """1, 2, 4, 8, 16, 32, 48, 64, 96 and so on."""
    size = 1 << (rows - 1).bit_length()
    return size * 3 // 4 if size >= 64 and rows <= size * 3 // 4 else size


class Runner:
    def __init__(self, batch: Batch, graphs: Eager, pages_grew: Callable[[], None]) -> None:
        self.batch, self.graphs, self.cache, self._pages_grew = batch, graphs, batch.cache, pages_grew
        self._widths = (min(FAR_FROM[layer.head_size] for layer in batch.target.layers), _MIDDLING_WIDTH)
        """Within the first, attention is one launch. A drafter may look at all the columns that it is given."""

    def prefill(self, rows: Sequence[int], spans: Sequence[range], taught: int, in_bulk: int) -> Tensor:
        """Cache these tokens of the rows, and show the drafter the last `taught` of each. Returns the last logits.

        Several rows must fit one chunk. The first `in_bulk` tokens go in long chunks, the odd one first, so that all
        the others have one shape. The rest go in short ones.
        """
        batch, longest, begin = self.batch, max(map(len, spans)), 0
        long_ends = range((in_bulk - 1) % CHUNK + 1, in_bulk + 1, CHUNK)
        for end in sorted({*long_ends, *range(in_bulk + SHORT_CHUNK, longest, SHORT_CHUNK), longest}):
            count, chunks = padded_count(end - begin), [span[begin:end] for span in spans]
            if len(rows) > 1:  # no graph needs its shape
                count = -(-(end - begin) // PIECE) * PIECE
            for row, chunk in zip(rows, chunks, strict=True):
                self.cache.hold(row, chunk.start, chunk.start + count)
            self.publish()
            batch.aim(rows, chunks, end == longest)
            width = batch.length if any(chunk.start for chunk in chunks) else count
            if len(rows) == 1 and batch.target.captures_prompts:
                made = self.graphs.run(*self._chunk(count, width))
            else:
                made = batch.prefill(len(rows), count, width, chunks[0].start)
            for place, (row, span, chunk) in enumerate(zip(rows, spans, chunks, strict=True)):
                batch.teach(place, row, self.width(chunk.start + count), chunk, span.stop - taught, made)
            begin = end
        return made.last_logits.clone()  # a graph's result doesn't outlast the next graph

    def first_tokens(self, rows: range, logits: Tensor, longest: int) -> Outcome:
        if odd := -logits.shape[-1] % PIECE:  # the order of a row's sums goes by its alignment
            logits = torch.nn.functional.pad(logits, (0, odd))[..., :-odd]
        return _read_back(self.batch.first_tokens(slice(rows.start, rows.stop), self.width(longest), logits))

    def verify(self, size: int, budget: int, end: int) -> tuple[Verified, Callable[[], None]]:
        """The first half of a step, and the second, for when the host has decided the way."""
        self.publish()
        batch, width = self.batch, self.width(end)
        key = ("verification" if budget else "plain pass", *self._shared_key(), size, budget, width)
        verified = self.graphs.run(key, functools.partial(batch.verify, size, budget, width))
        follow = functools.partial(batch.follow, size, width, verified)
        if not self.graphs.gave(key, verified):
            return verified, follow
        return verified, functools.partial(self.graphs.run, (f"end of a {key[0]}", id(verified)), follow)

    def step(self, size: int, budget: int, end: int) -> Outcome:
        """`end` is beyond every token that the step can store."""
        self.publish()
        return _read_back(self.graphs.run(*self._step(size, budget, self.width(end))))

    def prepare(self, size: int, budgets: FixedBudget) -> None:
        """After a call of this size, capture what most others will need. Smaller passes fit larger ones' memory."""
        for count, width in [(CHUNK, self.batch.length), *((count, count) for count in reversed(_COUNTS))]:
            self.graphs.prepare(*self._chunk(count, width))
        for budget in budgets.options(size):
            self.graphs.run(*self._step(size, budget, self._widths[0]))  # on no request: each sort must have run once
            self.graphs.prepare(*self._step(size, budget, self._widths[1]))
        for other in _PREPARED_SIZES:
            for budget in budgets.options(other):
                if other <= self.batch.rows and other * (budget + 1) <= _PREPARED_NODES:
                    self.graphs.prepare(*self._step(other, budget, self._widths[0]))

    def width(self, end: int) -> int:
        """For a pass that stores tokens before `end`. It can emit one at `end`, and a row that is full would end."""
        return next((width for width in self._widths if end + 2 <= width), self.batch.length)

    def _chunk(self, count: int, width: int) -> tuple[tuple[Any, ...], Callable[[], Any]]:
        key = ("prompt's chunk", *self._shared_key(), count, width)
        return key, functools.partial(self.batch.prefill, 1, count, width, None)

    def _step(self, size: int, budget: int, width: int) -> tuple[tuple[Any, ...], Callable[[], Emitted]]:
        key = ("step" if budget else "plain step", *self._shared_key(), size, budget, width, self.batch.sampler.kind)
        return key, functools.partial(self.batch.step, size, budget, width)

    def _shared_key(self) -> tuple[Any, ...]:
        return self.batch.rows, self.batch.length, self.batch.shifted, self.batch.typed

    def publish(self) -> None:
        self.cache.publish()
        self._pages_grew()


def _read_back(emitted: Emitted) -> Outcome:
    tokens = emitted.tokens.to("cpu", non_blocking=True)
    log_probs = None if emitted.log_probs is None else emitted.log_probs.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream(emitted.tokens.device).record_event() if emitted.tokens.is_cuda else None

    def wait() -> tuple[list[list[int]], Sequence[list[float] | None]]:
        if done:
            done.synchronize()
        return tokens.tolist(), [None] * len(tokens) if log_probs is None else log_probs.tolist()

    return wait
