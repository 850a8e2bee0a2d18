"""The state of a DeepSeek-V4 compressor: one entry for each whole group of tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.state.memory import PAGE_SIZE, Row, pages_for
from rtkernels.generation.state.passes import SHORT_CHUNK, Pass, PromptPass, TreePass
from rtkernels.reference.kv import KEY_WIDTH, LATENT_WIDTH


class EntryLayer(NamedTuple):
    rate: int
    has_index: bool
    heads: int = 1
    head_size: int = LATENT_WIDTH

    @property
    def window(self) -> int:
        """Names the pool of entries at this rate."""
        return -self.rate

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (1, self.head_size), (1, self.head_size)

    def rows(self, dtype: Any) -> list[Row]:
        if dtype == torch.float8_e4m3fn:
            raise ValueError("cache_dtype can't be fp8 for a model that compresses its cache, as DeepSeek-V4 does")
        index = Row((KEY_WIDTH,), dtype if dtype == torch.float32 else torch.bfloat16)
        return [Row((self.head_size,), dtype), *[index] * self.has_index]

    def state(self, pool: int | None, *arrays: Tensor) -> Any:
        return Entries(self, pool, *arrays)


class Entries:
    def __init__(self, layer: EntryLayer, pool: int | None, entries: Tensor, index_keys: Tensor | None = None) -> None:
        self.rate, self.pool, self.entries, self.index_keys = layer.rate, pool, entries, index_keys
        self.page_stride = entries.stride(0) // layer.head_size
        """In entries, as other arrays lie between its pages."""

    def attend(self, at: Pass, q: Tensor, scale: float, index: tuple[Tensor, Tensor, int] | None) -> list[Tensor]:
        """o and lse. `index` is an indexer's queries, weights and k. Parts bound a long chunk's scratch."""
        assert isinstance(at, PromptPass | TreePass)
        room = at.tables[self.pool].shape[1] * PAGE_SIZE // self.rate + 1
        table, parts = at.tables[self.pool][:, : pages_for(room + q.shape[1])], []
        tree, step = (at.tree, q.shape[1]) if isinstance(at, TreePass) else (None, SHORT_CHUNK)
        options = {"rate": self.rate, "page_stride": self.page_stride}
        for first in range(0, q.shape[1], step):
            own = (slice(None), slice(first, first + step))
            text = (table, at.lengths.where(at.lengths < 0, at.lengths + first) if first else at.lengths)
            if index:
                chosen = rkt.select_tokens(
                    index[0][own], index[1][own], self.index_keys, *text, tree, index[2], **options
                )
            else:
                chosen = rkt.select_tokens(None, None, self.entries, *text, tree or q[own].shape[1], room, **options)
            parts.append(self._attend_to(q[own], scale, *chosen))
        return [torch.cat(some, 1) if some[1:] else some[0] for some in zip(*parts, strict=True)]

    def _attend_to(self, q: Tensor, scale: float, slots: Tensor, lasts: Tensor) -> list[Tensor]:
        """A query's entries are a text of its own, on pages of one token. They are few, so one block sums them."""
        width, count = LATENT_WIDTH, (len(self.entries) - 1) * self.page_stride + PAGE_SIZE
        pages = self.entries.as_strided((count, 1, 1, width), (width, width, width, 1))
        paged = (pages, pages, slots.flatten(0, 1), lasts.flatten())
        results = rkt.block_attention(q.flatten(0, 1)[:, None], *paged, scale=scale, split=False, return_lse=True)
        return [one[:, 0].unflatten(0, q.shape[:2]) for one in results]
