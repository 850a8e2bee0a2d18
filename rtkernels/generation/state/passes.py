"""One run of [B, n] tokens through the layers: where the tokens stand, and what each layer's state does with them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.generation.state.memory import PAGE_SIZE

Tables = Mapping[int | None, Tensor]
"""Each pool's block table [B, pages], by the pool's window. -R stands for that of entries that pool R tokens."""

RECURRENT = 0
"""Stands for the window of the pool of recurrent states, whose table has one page for each request."""

SHORT_CHUNK = 256
"""Up to so many tokens after a text's first chunk go through a step's kernels, and get the bits that decoding gives."""
OPENING_CHUNK = 512
"""Up to so many that begin a prompt go through kernels whose bits depend on no other prompt."""


class State(Protocol):
    """What one layer remembers of every request. The cache commits and frees it."""

    def extend(self, at: "PromptPass", *inputs: Any) -> Tensor:
        """Mix consecutive tokens that follow the text."""

    def verify(self, at: "TreePass", *inputs: Any) -> Tensor:
        """Mix a tree's nodes, and change nothing that is committed."""


class PagedState(State, Protocol):
    """One that holds something of each token."""

    def write(self, slots: Tensor, first: Tensor, second: Tensor) -> None:
        """Store T tokens as transformers' cache has them: two tensors [heads, T, width]."""

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse, for `slots` [B, T]: [B, heads, T, width] each."""


class Chosen(NamedTuple):
    """What an indexer gives each token: `select_tokens`'s results."""

    slots: Tensor
    lasts: Tensor


class Pass:
    positions: Tensor
    token_types: Tensor | None = None
    """[B], for the few models that embed one for each token."""
    columns: Tensor | None = None
    """[B, n], the tokens' places in `generate`'s padded batch, for the few that go by those."""
    layer_inputs: Tensor
    """[B, n, layers, D], where the embedding has something for each layer."""
    chosen: Chosen
    """The last indexer's, for layers that have none."""
    slots: dict[int | None, Tensor]
    """Where the tokens are stored in each pool, or [B] for RECURRENT. -1 is nowhere."""

    def __init__(self, states: Sequence[Any], tables: Tables, lengths: Tensor, wanted: Sequence[int]) -> None:
        """`lengths` [B] counts the tokens before these, and is negative for a row with no request."""
        self.states, self.tables, self.lengths, self._wanted = states, tables, lengths, wanted
        self._paged = {window: table for window, table in tables.items() if window is None or window > 0}
        self.slots = {window: table[:, 0] for window, table in tables.items() if window == RECURRENT}
        self.layer_outputs: dict[int, Any] = dict.fromkeys(wanted)
        """The model fills these in."""

    def mix(self, state: State, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def joined_outputs(self) -> Tensor | None:
        """The wanted layers' outputs, side by side."""
        return torch.cat([self.layer_outputs[index] for index in self._wanted], -1) if self._wanted else None


class PromptPass(Pass):
    """`count` consecutive tokens. Padding goes at the end, where no token looks, and is overwritten later."""

    def __init__(
        self,
        states: Sequence[Any],
        tables: Tables,
        lengths: Tensor,
        count: int,
        wanted: Sequence[int] = (),
        *,
        start: int | None = None,
        last: Tensor | None = None,
        opens: bool = False,
        page_size: int = PAGE_SIZE,
    ) -> None:
        """`start` is every row's length, where the pass won't be replayed for another. `last` [B] is each row's last
        column before its padding. A chunk that `opens` is as OPENING_CHUNK describes."""
        super().__init__(states, tables, lengths, wanted)
        self.start, self.opens, self._count, self._last = start, opens, count, last
        self.is_short = count <= SHORT_CHUNK and not opens
        self.positions = lengths.clamp(min=0)[:, None] + torch.arange(count, device=lengths.device)
        self.slots |= {window: self._slots(table, page_size) for window, table in self._paged.items()}

    @functools.cached_property
    def counts(self) -> Tensor | int:
        """A recurrent state can't be overwritten, so it mustn't take the padding."""
        return self._count if self._last is None else self._last + 1

    def mix(self, state: State, *inputs: Any) -> Tensor:
        return state.extend(self, *inputs)

    def _slots(self, table: Tensor, page_size: int) -> Tensor:
        columns = self.positions // page_size
        pages = table.gather(1, columns.clamp(max=table.shape[1] - 1))
        stored = (self.lengths >= 0)[:, None] & (columns < table.shape[1]) & (pages >= 0)
        return torch.where(stored, pages * page_size + self.positions % page_size, -1)


class TreePass(Pass):
    def __init__(
        self, states: Sequence[Any], tables: Tables, lengths: Tensor, tree: Tree, wanted: Sequence[int] = ()
    ) -> None:
        super().__init__(states, tables, lengths, wanted)
        self.tree = tree
        self.commits: list[Callable[..., None]] = []
        """Recurrent states leave here what takes them along a path."""
        self.after_compaction: list[Callable[[Pass, Accepted], None]] = []
        """And compressors what pools the accepted tokens."""
        for window, table in self._paged.items():
            self.positions, self.slots[window] = rkt.tree_slots(tree, table, lengths, PAGE_SIZE)

    def mix(self, state: State, *inputs: Any) -> Tensor:
        return state.verify(self, *inputs)
