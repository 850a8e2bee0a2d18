"""The state of grouped-query attention: every token's keys and values, or a sliding window's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.state.memory import PAGE_SIZE, Row, gather
from rtkernels.generation.state.passes import Pass, PromptPass, TreePass
from rtkernels.ops.attention.config import KERNEL_WIDTHS

HEAD_SIZES = tuple(KERNEL_WIDTHS)
"""Those of our attention kernels."""


class AttentionLayer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    causal: bool = True
    widths: tuple[int, int] | None = None
    """Of the model's own keys and values, which are padded with zeros to `head_size`."""
    chunked: bool = False

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        key_width, value_width = self.widths or (self.head_size, self.head_size)
        return (self.kv_heads, key_width), (self.kv_heads, value_width)

    def rows(self, dtype: Any) -> list[Row]:
        return [Row((self.kv_heads, self.head_size), dtype)] * 2

    def state(self, pool: int | None, *arrays: Tensor) -> "KeysAndValues":
        return KeysAndValues(self, pool, *arrays)


class KeysAndValues:
    """A layer stores its tokens, and then mixes their queries [B, n, H, D]. Nodes lie beyond the committed text."""

    def __init__(self, layer: AttentionLayer, pool: int | None, keys: Tensor, values: Tensor) -> None:
        self.layer, self.pool, self.keys, self.values = layer, pool, keys, values
        self._options: dict[str, Any] = {
            name: getattr(layer, name) for name in ("scale", "window", "chunked", "soft_cap")
        }

    def store(self, at: Pass, k: Tensor, v: Tensor) -> None:
        rkt.store_kv(k, v, at.slots[self.pool], self.keys, self.values)

    def rotate_and_store(self, at: Pass, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, **options: Any) -> Tensor:
        """Returns the rotated queries. `options` are `rope_store_kv`'s."""
        return rkt.rope_store_kv(q, k, v, cos_sin, at.positions, at.slots[self.pool], self.keys, self.values, **options)

    def extend(self, at: PromptPass, q: Tensor, sinks: Tensor | None = None, lse: bool = False) -> Tensor:
        paged, causal = (self.keys, self.values, at.tables[self.pool], at.lengths), self.layer.causal
        options = {"causal": causal, "exact": causal and at.is_short, "split": not at.opens, **self._options}
        return rkt.block_attention(q, *paged, sinks=sinks, return_lse=lse, **options)

    def verify(self, at: TreePass, q: Tensor, sinks: Tensor | None = None, lse: bool = False) -> Tensor:
        paged = (self.keys, self.values, at.tables[self.pool], at.lengths)
        return rkt.tree_attention(q, *paged, at.tree, exact=True, sinks=sinks, return_lse=lse, **self._options)

    def write(self, slots: Tensor, first: Tensor, second: Tensor) -> None:
        k, v = (as_rows(heads, self.layer.head_size) for heads in (first, second))
        rkt.store_kv(k, v, slots, self.keys, self.values)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        places = (slots // PAGE_SIZE, slots % PAGE_SIZE)
        (_, key_width), (_, value_width) = self.layer.cached_shapes
        k, v = gather(self.keys, *places)[..., :key_width], gather(self.values, *places)[..., :value_width]
        return k.transpose(1, 2), v.transpose(1, 2)


def as_rows(heads: Tensor, head_size: int) -> Tensor:
    """transformers' [..., H, n, D] as our kernels take it: [..., n, H, head_size], in aligned rows."""
    rows = heads.transpose(-3, -2)
    if rows.shape[-1] < head_size:
        rows = torch.nn.functional.pad(rows, (0, head_size - rows.shape[-1]))
    return aligned(rows)


def aligned(rows: Tensor) -> Tensor:
    *outer, last = rows.stride()
    as_it_is = last == 1 and not any(step % 8 for step in (*outer, rows.storage_offset()))
    return rows if as_it_is else rows.clone(memory_format=torch.contiguous_format)
