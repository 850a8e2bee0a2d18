"""The running requests on the device, a row each, and the two things done to them: a chunk of prefill, and a step.

Nothing here waits for the GPU, and every tensor keeps its address, so a captured pass serves call after call.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.generation.drafters.protocol import Drafter, Requests, TargetOutput
from rtkernels.generation.engine.request import NO_TOKEN, Request
from rtkernels.generation.engine.sampler import Sampler, Texts
from rtkernels.generation.models.base import Target
from rtkernels.generation.models.projections import bulk
from rtkernels.generation.state.cache import Cache
from rtkernels.generation.state.memory import pages_for, upload
from rtkernels.generation.state.passes import OPENING_CHUNK, Pass, PromptPass, Tables, TreePass
from rtkernels.ops.results import MAX_DEPTH

_PROMPT_LOGITS = 256
"""The rows of a prompt's logits that a drafter sees at once."""


class Emitted(NamedTuple):
    tokens: Tensor
    """int32 [B, max_depth + 1], padded with -1."""
    log_probs: Tensor | None


class Prefilled(NamedTuple):
    hidden: Tensor
    last_logits: Tensor
    layer_outputs: Tensor | None


class Verified(NamedTuple):
    at: TreePass
    logits: Tensor
    positions: Tensor
    """The nodes' places in their texts."""


class Batch:
    """`width` is how many tokens of each row a pass can reach. A narrow pass launches less."""

    def __init__(self, target: Target, drafter: Drafter, cache: Cache, rows: int, length: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=cache.device)

        self.target, self.drafter, self.cache, self.rows, self.length = target, drafter, cache, rows, length
        self.sampler = Sampler(rows, target.anatomy.vocab_size, cache.device)
        self.tables = cache.new_tables(rows, length)
        self.tokens, self.seeds = zeros(rows, length), zeros(rows, dtype=torch.int64)
        self._counters, self._chunk = zeros(7, rows), zeros(4, rows)
        self.lengths, self.remaining, self.roots, self.prompt_lens = self._counters[:4]
        self.shifts, self.token_types, self.paddings = self._counters[4:]
        self.shifted = self.typed = False
        """Whether any request of the call has a shift, or a token type."""
        self._decided = zeros(rows, MAX_DEPTH + 2)
        self._roots_alone = dataclasses.replace(
            rkt.tree_from_parents(zeros(rows, 1), zeros(rows, 1) - 1), tokens=self.roots[:, None]
        )
        self.layers: Sequence[int] = ()
        """Those whose outputs the drafter reads. It then has to see every token."""

    def clear(self, rows: int, width: int) -> None:
        self.tokens[:rows, :width].zero_()
        self._counters.zero_()
        self.lengths.fill_(-1)

    def admit(self, row: int, request: Request) -> None:
        """Its last token stands as a root, whose logits the prefill gives."""
        text = request.text
        upload(self.tokens[row, : len(text)], text)
        lengths = [len(text) - 1, request.remaining, text[-1], request.prompt_length]
        upload(self._counters[:, row], [*lengths, request.shift, request.token_type or 0, request.padding])
        if request.seed:
            self.seeds[row].fill_(request.seed)

    def end(self, row: int) -> None:
        self.lengths[row].fill_(-1)
        self.remaining[row].fill_(0)

    def move(self, row: int, to: int) -> None:
        self.tokens[to], self.seeds[to], self._counters[:, to] = (
            self.tokens[row],
            self.seeds[row],
            self._counters[:, row],
        )
        self.end(row)

    def aim(self, rows: Sequence[int], spans: Sequence[range], is_last: bool) -> None:
        """The next chunk is these tokens of these rows."""
        unknown = is_last and not self.layers  # what follows a text's last token
        columns = [(row, span.start, span[-1], span.stop - unknown) for row, span in zip(rows, spans, strict=True)]
        upload(self._chunk[:, : len(rows)], list(zip(*columns, strict=True)))

    def prefill(self, size: int, count: int, width: int, start: int | None) -> Prefilled:
        """The chunk, as `size` rows of `count` tokens. A shorter row repeats its last token."""
        rows, starts, lasts = self._chunk[:3, :size]
        tables = {window: table.index_select(0, rows) for window, table in self._tables(slice(None), width).items()}
        last = lasts - starts
        is_first = width == count  # any other chunk sees the whole table
        opens = is_first and count <= OPENING_CHUNK and self.target.exact and self.target.mixes_starts
        at = PromptPass(self.cache.all_states, tables, starts, count, self.layers, start=start, last=last, opens=opens)
        tokens = self.tokens[rows[:, None], at.positions.minimum(lasts[:, None])].clamp(min=0)
        self._add_extras(at, rows)
        with bulk(not (at.is_short or opens)):
            return Prefilled(*self.target.prefill(tokens, at, last), at.joined_outputs())

    def teach(self, place: int, row: int, width: int, chunk: range, wanted_from: int, made: Prefilled) -> None:
        """Show the drafter a row's chunk: its hidden states, or the pieces of its logits that reach `wanted_from`."""
        requests = self._requests(slice(row, row + 1), width)._replace(lengths=self._chunk[3, place : place + 1])
        own = (place, None, slice(None if getattr(self.drafter, "takes_padding", False) else len(chunk)))
        if made.layer_outputs is not None:
            self.drafter.read_prompt(requests, chunk.start, TargetOutput(None, made.layer_outputs[own]))
            return
        for first, hidden in zip(chunk[::_PROMPT_LOGITS], made.hidden[own].split(_PROMPT_LOGITS, 1), strict=False):
            if min(first + _PROMPT_LOGITS, chunk.stop) > wanted_from:
                self.drafter.read_prompt(requests, first, TargetOutput(self.target.head(hidden)))

    def first_tokens(self, rows: slice, width: int, logits: Tensor) -> Emitted:
        accepted, emitted = self._accept(rows, width, self._lone_roots(rows), logits, self.lengths[rows, None])
        self._append(rows, width, accepted)
        return emitted

    def step(self, size: int, budget: int, width: int) -> Emitted:
        """Draft, verify, choose, accept, commit and learn, for the first `size` rows."""
        at, logits, positions = verified = self.verify(size, budget, width)
        accepted, emitted = self._accept(slice(size), width, at.tree, logits, positions)
        self._commit(verified, width, accepted)
        return emitted

    def verify(self, size: int, budget: int, width: int) -> Verified:
        requests = self._requests(rows := slice(size), width)
        tree = self._draft(requests, budget) if budget else self._lone_roots(rows)
        at = TreePass(self.cache.all_states, self._tables(rows, width), requests.lengths, tree, self.layers)
        positions = at.positions
        self._add_extras(at, rows)
        return Verified(at, self.target.verify(tree.tokens, at), positions)

    def decide(self, paths: Sequence[Sequence[int]]) -> None:
        """Where the host chooses: the tokens that each row emits in this pass."""
        room = self._decided.shape[1] - 1
        upload(self._decided[: len(paths)], [[len(path), *path, *[-1] * (room - len(path))] for path in paths])

    def follow(self, size: int, width: int, verified: Verified | None) -> None:
        """Go the way that was decided, through the verified trees, or after a prefill."""
        tree, decided = verified.at.tree if verified else self._lone_roots(slice(size)), self._decided[:size]
        chosen = decided[:, 1:].gather(1, tree.depths.clamp(0, MAX_DEPTH).long())
        accepted = rkt.accept_tree(tree, chosen, max_tokens=decided[:, 0])
        self._commit(verified, width, accepted) if verified else self._append(slice(size), width, accepted)

    def _add_extras(self, at: Pass, rows: slice | Tensor) -> None:
        if self.target.anatomy.counts_columns:
            at.columns = at.positions + self.paddings[rows][:, None]
        if self.shifted:
            at.positions = (at.positions + self.shifts[rows][:, None]).clamp(min=0)
        if self.typed:
            at.token_types = self.token_types[rows]

    def _commit(self, verified: Verified, width: int, accepted: Accepted) -> None:
        at, rows = verified.at, slice(len(verified.logits))
        self.cache.commit(at, accepted)
        if at.tree.tokens.shape[1] > 1 or self.layers:
            output = TargetOutput(verified.logits, at.joined_outputs())
            self.drafter.learn(self._requests(rows, width), at.tree, output, accepted)
        self._append(rows, width, accepted)

    def _draft(self, requests: Requests, budget: int) -> Tree:
        tree, size = self.drafter.draft(requests, budget), len(requests.lengths)
        if not isinstance(tree, Tree) or tree.tokens.shape != (size, budget + 1):
            raise ValueError(f"the drafter should return a Tree whose tokens are [{size}, {budget + 1}]")
        if tree.max_depth > self.drafter.max_depth:
            tree = dataclasses.replace(tree, max_depth=self.drafter.max_depth)  # there are pages for no longer a path
        # Whatever it proposed, the root is the text's own, and the embedding can look every token up.
        tokens = tree.tokens.clamp(0, self.target.anatomy.vocab_size - 1)
        tokens[:, 0] = self.roots[:size]
        return dataclasses.replace(tree, tokens=tokens)

    def _accept(
        self, rows: slice, width: int, tree: Tree, logits: Tensor, positions: Tensor
    ) -> tuple[Accepted, Emitted]:
        """Stop tokens are left to the host, so that no graph depends on them."""
        texts = Texts(self.tokens[rows, :width], self.lengths[rows], self.prompt_lens[rows], self.seeds[rows])
        chosen = self.sampler.choose(logits, tree, texts, positions)
        accepted = rkt.accept_tree(tree, chosen, max_tokens=self.remaining[rows])
        if not self.sampler.kind.log_probs:
            return accepted, Emitted(accepted.tokens, None)
        log_probs = rkt.token_log_probs(logits, chosen.clamp(min=0)).gather(1, accepted.path.clamp(min=0).long())
        return accepted, Emitted(accepted.tokens, log_probs)

    def _append(self, rows: slice, width: int, accepted: Accepted) -> None:
        """A row that emitted NO_TOKEN ends here."""
        text = (self.tokens[rows, :width], self.lengths[rows], self.remaining[rows])
        rkt.append_tokens(accepted, *text, stop_tokens=(NO_TOKEN,))
        torch.clamp(accepted.last_tokens, min=0, out=self.roots[rows])

    def _lone_roots(self, rows: slice) -> Tree:
        return Tree(*(field[rows] for field in self._roots_alone._arrays()), 0)  # type: ignore[call-arg]

    def _tables(self, rows: slice, width: int) -> Tables:
        return {window: table[rows, : pages_for(width)] for window, table in self.tables.items()}

    def _requests(self, rows: slice, width: int) -> Requests:
        temperature = self.sampler.numbers["temperature"][rows]
        return Requests(self.tokens[rows, :width], self.lengths[rows], temperature, self._tables(rows, width)[None])
