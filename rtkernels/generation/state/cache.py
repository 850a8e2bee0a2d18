"""The cache: a state for each of a model's layers, and the pools that hold them."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rtkernels import Accepted
from rtkernels.generation.state.memory import Pages, Row, pages_for
from rtkernels.generation.state.passes import RECURRENT, PagedState, Tables, TreePass
from rtkernels.generation.state.pool import EntryPool, Held, PagePool, RecurrentPool
from rtkernels.generation.state.recurrent import Matrix, RecurrentLayer, Tail

Kept = dict[int | None, Held]
"""A request's pages in each pool, which outlast its row."""


class LayerShape(Protocol):
    """What a model says of a layer, so that the cache can make its state."""

    @property
    def heads(self) -> int: ...

    @property
    def head_size(self) -> int: ...

    @property
    def window(self) -> int | None: ...

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The heads and the width of the two tensors that transformers' cache has for it."""

    def rows(self, dtype: Any) -> list[Row]:
        """What it keeps of each token."""

    def state(self, pool: int | None, *arrays: Tensor) -> PagedState:
        """Over one array for each of those, in the pool that has this window."""


class Cache:
    """Requests are known by their rows. There is always a pool with no window, whose page numbers drafters use too."""

    def __init__(self, layers: Sequence[LayerShape], dtype: Any, device: Any) -> None:
        self.device, self.pools, states = device, dict[int | None, PagePool](), dict[int, PagedState]()
        for window in dict.fromkeys([None, *(layer.window for layer in layers)]):
            members = {index: layer for index, layer in enumerate(layers) if layer.window == window}
            kind = EntryPool if window and window < 0 else PagePool
            pool = kind(window, [row for layer in members.values() for row in layer.rows(dtype)], device)
            if pool.memory:
                states |= zip(members, states_in(pool.memory, list(members.values()), window), strict=True)
            self.pools[window] = pool
        self.states = [states[index] for index in range(len(layers))]
        self.recurrent: list[Tail | Matrix] = []

    def add_recurrent(self, layers: Sequence[RecurrentLayer], dtype: Any) -> None:
        pool = self.pools[RECURRENT] = RecurrentPool([layer.row(dtype) for layer in layers], self.device)
        self.recurrent = [layer.state(array[:, 0]) for layer, array in zip(layers, pool.memory.arrays, strict=True)]

    @property
    def all_states(self) -> list[Any]:
        """As a pass has them."""
        return [*self.states, *self.recurrent]

    @property
    def nbytes(self) -> int:
        return sum(pool.memory.nbytes for pool in self.pools.values() if pool.memory)

    def new_tables(self, rows: int, length: int) -> Tables:
        shape = (rows, pages_for(length))
        return {window: torch.empty(shape, dtype=torch.int32, device=self.device) for window in self.pools}

    def start(self, tables: Tables, rows: int, whole: bool) -> None:
        for window, pool in self.pools.items():
            pool.start(tables[window], rows, whole)

    def bytes_for(self, start: int, end: int) -> int:
        """What `hold` gives a request."""
        return sum(pool.bytes_for(start, end) for pool in self.pools.values())

    def hold(self, row: int, start: int, end: int) -> None:
        for pool in self.pools.values():
            pool.hold(row, start, end)

    def keep(self, row: int) -> Kept:
        return {window: pool.keep(row) for window, pool in self.pools.items()}

    def adopt(self, row: int, kept: Kept, length: int) -> None:
        for window, pool in self.pools.items():
            pool.adopt(row, kept[window], length)

    def drop(self, kept: Kept) -> None:
        for window, pool in self.pools.items():
            pool.drop(kept[window])

    def free(self, row: int) -> None:
        for pool in self.pools.values():
            pool.free(row)

    def move(self, row: int, to: int) -> None:
        for pool in self.pools.values():
            pool.move(row, to)

    def publish(self) -> None:
        for pool in self.pools.values():
            pool.publish()

    def commit(self, verified: TreePass, accepted: Accepted) -> None:
        for pool in self.pools.values():
            pool.commit(verified, accepted)
        for finish in verified.after_compaction:
            finish(verified, accepted)

    def trim(self) -> None:
        for pool in self.pools.values():
            if pool.memory:
                pool.memory.trim()


def states_in(memory: Pages, layers: Sequence[LayerShape], pool: int | None) -> list[PagedState]:
    """`memory` was made for these layers' rows, in order."""
    arrays = iter(memory.arrays)
    return [layer.state(pool, *itertools.islice(arrays, len(layer.rows(None)))) for layer in layers]
