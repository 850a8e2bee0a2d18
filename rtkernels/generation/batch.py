"""The requests being decoded, on the model's device: their prefill, and one step of all of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Tree
from rtkernels.generation.cache import PAGE_SIZE, PagedCache, Pass, PromptPass, TreePass
from rtkernels.generation.drafters.protocol import Drafter, Requests, TargetOutput
from rtkernels.generation.models.target import Target
from rtkernels.generation.settings import FILTERS, PENALTIES, Settings

_PREFILL_TOKENS = 16384
"""A batch's prompts go through the model in groups of about this many tokens."""
_PROMPT_LOGITS, _PROMPT_STATES = 256, 2048
"""The rows of a prompt that a drafter sees at once."""


class Emitted(NamedTuple):
    tokens: Tensor
    """int32 [B, max_depth + 1], padded with -1."""
    log_probs: Tensor | None


class Batch:
    """Every tensor here keeps its address, so that a captured step serves call after call."""

    def __init__(
        self, target: Target, drafter: Drafter, max_batch: int, max_length: int, pages: int, cache_dtype: Any
    ) -> None:
        def zeros(*shape: int, dtype: Any = torch.int32) -> Tensor:
            return torch.zeros(max_batch, *shape, dtype=dtype, device=target.anatomy.device)

        self.target, self.drafter, self.max_length = target, drafter, max_length
        self.cache = PagedCache(target.anatomy, max_batch, max_length, pages, cache_dtype)
        self.tokens, self.seeds = zeros(max_length), zeros(dtype=torch.int64)
        self.roots, self.lengths, self.remaining, self.prompt_lens = zeros(), zeros(), zeros(), zeros()
        self.numbers = {name: zeros(dtype=torch.float32) for name in ("temperature", "top_p", "min_p", *PENALTIES)}
        self.numbers |= {"top_k": zeros(), "min_new_tokens": zeros()}
        self._roots_alone = rkt.tree_from_parents(zeros(1), zeros(1) - 1)
        self._roots_alone.tokens = self.roots[:, None]
        self._token_lists: dict[tuple[int, ...], Tensor] = {}
        self._layers: Sequence[int] = ()
        """Those whose outputs the drafter reads. It then has to see every token."""
        target.reserve(max_length)
        self._drafters_memory = drafter.reserve(pages, PAGE_SIZE, max_length) if hasattr(drafter, "reserve") else None

    def requests(self, rows: slice) -> Requests:
        return Requests(
            self.tokens[rows], self.lengths[rows], self.numbers["temperature"][rows], self.cache.block_table[rows]
        )

    def start(
        self, prompts: Sequence[Tensor], max_new_tokens: Sequence[int], room: int, settings: Settings, drafts: bool
    ) -> None:
        """Take on these prompts, with `room` in the cache for each. A prompt's last token is its first tree's root.

        `drafts` is False if every step's budget will be 0.
        """
        self.size, self.settings = len(prompts), settings
        self._layers = getattr(self.drafter, "target_layers", ()) if drafts else ()
        self.cache.assign(self.size, room)
        padded = torch.nn.utils.rnn.pad_sequence(list(prompts), batch_first=True)
        self.tokens[: self.size, : padded.shape[1]] = padded
        self.roots[: self.size] = torch.stack([prompt[-1] for prompt in prompts])
        self.prompt_lens[: self.size] = torch.tensor([len(prompt) for prompt in prompts])
        self.remaining[: self.size] = torch.tensor(max_new_tokens)
        torch.sub(self.prompt_lens, 1, out=self.lengths)
        for name, value in ({"temperature": 0} | settings.numbers).items():
            self.numbers[name].fill_(min(value, 2**31 - 1))
        if "temperature" in settings.numbers:
            self.seeds[: self.size] = torch.randint(2**63 - 1, (self.size,), device="cpu")
        for tokens in {settings.suppressed, settings.held_back} - self._token_lists.keys():
            known = [token for token in tokens if 0 <= token < self.target.anatomy.vocab_size]
            self._token_lists[tokens] = self.seeds.new_tensor(known)

    def prefill(self, lengths: Sequence[int], taught: int) -> None:
        """Cache each request's first `lengths[b]` tokens, and show the drafter the last `taught` ones' logits."""
        group = max(_PREFILL_TOKENS // max(*lengths, 1), 1)
        for first in range(0, self.size, group):
            rows = range(first, min(first + group, self.size))
            longest = max(lengths[first : rows.stop])
            if not longest:
                continue
            attention = PromptPass(self.cache, rows, longest, self._layers)
            hidden = self.target.hidden_states(self.tokens[first : rows.stop, :longest], attention)
            for row in rows:
                self._teach(row, lengths[row], taught, hidden[row - first], attention)

    def _teach(self, row: int, length: int, taught: int, hidden: Tensor, attention: PromptPass) -> None:
        requests, place = self.requests(slice(row, row + 1)), row - attention.rows.start
        first, chunk = (0, _PROMPT_STATES) if self._layers else (max(length - taught, 0), _PROMPT_LOGITS)
        for start in range(first, length, chunk):
            some = slice(start, min(start + chunk, length))
            logits = None if self._layers else self.target.head(hidden[None, some])
            self.drafter.read_prompt(
                requests, start, TargetOutput(logits, self._states(attention, (None, place, some)))
            )

    def _states(self, attention: Pass, part: Any = ...) -> Tensor | None:
        return torch.cat([attention.layer_outputs[index][part] for index in self._layers], -1) if self._layers else None

    def step(self, budget: int) -> Emitted:
        """Draft, verify, sample, accept, compact and learn, with no wait for the GPU."""
        requests, remaining = self.requests(slice(self.size)), self.remaining[: self.size]
        stop_tokens = self.settings.stop_tokens

        tree = self._draft(requests, budget)
        attention = TreePass(self.cache, tree, requests.lengths, self._layers)
        logits = self.target.logits(tree.tokens, attention)
        chosen = self._choose(logits, tree, requests, attention.positions)
        accepted = rkt.accept_tree(tree, chosen, stop_tokens=stop_tokens, max_tokens=remaining)
        if budget:
            rkt.compact_kv(self.cache.keys + self.cache.values, accepted, attention.block_table, requests.lengths)
        if budget or self._layers:
            self.drafter.learn(requests, tree, TargetOutput(logits, self._states(attention)), accepted)
        rkt.append_tokens(accepted, requests.tokens, requests.lengths, remaining, stop_tokens=stop_tokens)
        self.roots[: self.size] = accepted.last_tokens

        if not self.settings.log_probs:
            return Emitted(accepted.tokens, None)
        return Emitted(
            accepted.tokens, rkt.token_log_probs(logits, chosen).gather(1, accepted.path.clamp(min=0).long())
        )

    def end(self, rows: Any) -> None:
        """Make padding of these requests."""
        self.lengths[rows].fill_(-1)
        self.remaining[rows].fill_(0)

    def _draft(self, requests: Requests, budget: int) -> Tree:
        if not budget:
            return Tree(*(field[: self.size] for field in self._roots_alone._arrays()), 0)  # type: ignore[call-arg]
        tree = self.drafter.draft(requests, budget)
        if not isinstance(tree, Tree) or tree.tokens.shape != (self.size, budget + 1):
            raise ValueError(f"the drafter should return a Tree whose tokens are [{self.size}, {budget + 1}]")
        # Whatever it proposed, the root is the text's own, and the embedding can look every token up.
        tokens = tree.tokens.clamp(0, self.target.anatomy.vocab_size - 1)
        tokens[:, 0] = self.roots[: self.size]
        return dataclasses.replace(tree, tokens=tokens)

    def _choose(self, logits: Tensor, tree: Tree, requests: Requests, positions: Tensor) -> Tensor:
        """The target's token after each node. The noise goes by position, so no tree changes what is drawn."""
        settings, prompt_lens = self.settings, self.prompt_lens[: self.size]
        on = {name: self.numbers[name][: self.size] for name in settings.numbers}
        if penalties := {name: on[name] for name in PENALTIES if name in on}:
            rkt.penalize_logits(logits, tree, requests.tokens, requests.lengths, prompt_lens=prompt_lens, **penalties)
        if settings.suppressed:
            logits.index_fill_(2, self._token_lists[settings.suppressed], -torch.inf)
        if settings.held_back:
            tokens, too_early = (
                self._token_lists[settings.held_back],
                positions + 1 < (prompt_lens + on["min_new_tokens"])[:, None],
            )
            logits.index_copy_(2, tokens, logits.index_select(2, tokens).masked_fill_(too_early[..., None], -torch.inf))
        if "temperature" not in on:
            return rkt.sample_tokens(logits)
        filters = {name: on[name] for name in FILTERS if name in on}
        return rkt.sample_tokens(
            logits, temperature=on["temperature"], seeds=self.seeds[: self.size], positions=positions, **filters
        )
