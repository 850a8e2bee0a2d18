"""The page pool: which request holds which pages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Accepted
from rtkernels.generation.state.memory import PAGE_SIZE, Pages, Row, pages_for, upload
from rtkernels.generation.state.passes import RECURRENT, TreePass
from rtkernels.ops.results import MAX_BUDGET


class Held(NamedTuple):
    """Some of a request's pages."""

    first_column: int
    pages: list[int]

    def slots(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """-1 for tokens before the first page."""
        places = tokens // PAGE_SIZE - self.first_column
        return np.where(places < 0, -1, np.array(self.pages)[places.clip(0)] * PAGE_SIZE + tokens % PAGE_SIZE)


class PagePool:
    """The pages of all the layers that have one `window`. A request holds only those that it can still look at.

    The host deals the pages out. A freed page can be dealt again at once, as the device runs its work in order. Whole
    pages of committed tokens never change, so several may hold one.
    """

    def __init__(self, window: int | None, rows: Sequence[Row], device: Any, page_size: int = PAGE_SIZE) -> None:
        self.window, self.memory = window, Pages(rows, device, page_size) if rows else None
        self.page_bytes, self._reach = self.memory.page_bytes if self.memory else 0, window

    def start(self, table: Tensor, rows: int, whole: bool = False) -> None:
        """Begin with every page free. `table` is the device's block table, of which `rows` rows will be used. With
        `whole`, requests hold the pages before their windows too."""
        self.table, self._table = table.fill_(-1), np.full((rows, table.shape[1]), -1, np.int32)
        self._reach = None if whole else self.window
        self._held = [range(0)] * rows
        """The columns of the table that each row has pages for."""
        self._holders: list[int] = []
        """How many each page has."""
        self._free: list[int] = []
        self._changed = False

    @property
    def pages(self) -> int:
        """The most that were held at once. They are numbered from 0."""
        return len(self._holders)

    def bytes_for(self, start: int, end: int) -> int:
        return len(self._columns(start, end)) * self.page_bytes

    def hold(self, row: int, start: int, end: int) -> None:
        """Give `row` the pages for queries at positions from `start` up to `end`, and no others. `start` only rises."""
        held, wanted = self._held[row], self._columns(start, end)
        if wanted == held:
            return
        pages = self._table[row]
        self._let_go(pages[held.start : min(wanted.start, held.stop)].tolist())
        self._let_go(pages[max(wanted.stop, held.start) : held.stop].tolist())
        for column in range(max(held.stop, wanted.start), wanted.stop):
            pages[column], self._changed = self._take(), True
        self._held[row] = wanted

    def held(self, row: int) -> Held:
        columns = self._held[row]
        return Held(columns.start, self._table[row, columns.start : columns.stop].tolist())

    def keep(self, row: int) -> Held:
        """Hold the row's pages, whatever becomes of it, until `drop`."""
        self._join((held := self.held(row)).pages)
        return held

    def drop(self, kept: Held) -> None:
        self._let_go(kept.pages)

    def adopt(self, row: int, kept: Held, length: int) -> None:
        """An empty row gets the first `length` tokens. It shares their whole pages, and has a copy of the last."""
        self._adopt(row, kept, self._columns(length, length), length)

    def _adopt(self, row: int, kept: Held, columns: range, length: int) -> None:
        pages = kept.pages[columns.start - kept.first_column : columns.stop - kept.first_column]
        self._join(pages[: len(pages) - bool(length % PAGE_SIZE)])
        if length % PAGE_SIZE:
            original, pages[-1] = pages[-1], self._take()
            if self.memory:
                self.memory.copy(original, pages[-1])
        self._table[row, columns.start : columns.stop], self._held[row], self._changed = pages, columns, True

    def free(self, row: int) -> None:
        self.hold(row, 0, 0)

    def move(self, row: int, to: int) -> None:
        self._table[to], self._held[to], self._held[row] = self._table[row], self._held[row], range(0)
        self._changed = True

    def publish(self) -> None:
        """Make what was dealt out real on the device."""
        if self._changed:
            if self.memory:
                self.memory.grow(self.pages)
            columns = max(held.stop for held in self._held)
            upload(self.table[: len(self._table), :columns], self._table[:, :columns])
            self._changed = False

    def commit(self, verified: TreePass, accepted: Accepted) -> None:
        """The accepted nodes become each text's next tokens, in all these layers with one launch."""
        if self.memory and verified.tree.max_depth:
            rkt.compact_kv(self.memory.arrays, accepted, verified.tables[self.window], verified.lengths)

    def _columns(self, start: int, end: int) -> range:
        return range(max(start - self._reach + 1, 0) // PAGE_SIZE if self._reach else 0, pages_for(end))

    def _take(self) -> int:
        if not self._free:
            self._free.append(len(self._holders))
            self._holders.append(0)
        self._holders[page := self._free.pop()] = 1
        return page

    def _join(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def _let_go(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)


class EntryPool(PagePool):
    """Its pages hold an entry for each group of -`window` tokens. Past those, each of a tree's nodes may have one."""

    window: int

    def adopt(self, row: int, kept: Held, length: int) -> None:
        self._adopt(row, kept, self._columns(length, length), length // -self.window)

    def commit(self, verified: TreePass, accepted: Accepted) -> None:
        """The compressors pool the accepted tokens anew."""

    def _columns(self, start: int, end: int) -> range:
        entries = end // -self.window + min(end - start, MAX_BUDGET + 1)
        return range(pages_for(min(entries, end)))  # the table has room for `end`


class RecurrentPool(PagePool):
    """A request has one page, with the states of all the recurrent layers. Each token changes it, so none is shared."""

    memory: Pages

    def __init__(self, rows: Sequence[Row], device: Any) -> None:
        super().__init__(RECURRENT, rows, device, page_size=1)

    def keep(self, row: int) -> Held:
        """A copy of the states as the device will have them after the passes launched so far."""
        self.memory.copy(self._table[row, 0], page := super()._take())
        return Held(0, [page])

    def adopt(self, row: int, kept: Held, length: int) -> None:
        self.hold(row, length, length)
        self.memory.copy(kept.pages[0], self._table[row, 0])

    def commit(self, verified: TreePass, accepted: Accepted) -> None:
        for index, commit in enumerate(verified.commits):
            commit(accepted, after_commit=index > 0)

    def _columns(self, start: int, end: int) -> range:
        return range(end > 0)

    def _take(self) -> int:
        self.memory.clear(page := super()._take())
        return page
