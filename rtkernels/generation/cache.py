"""The paged KV cache of a model, and the two passes that fill and read it: over prompts, and over trees."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Tree
from rtkernels.generation.models.anatomy import Anatomy

PAGE_SIZE = 64

_BLOCK_TOKENS = 2048


class PagedCache:
    """A pool of pages in every layer. `assign` deals them out in runs, so a request's keys are also a dense tensor."""

    def __init__(self, anatomy: Anatomy, max_batch: int, max_length: int, pages: int, dtype: Any = None) -> None:
        self.layers, self.pages, self.pages_a_request = anatomy.layers, pages, 0
        kind = {"dtype": dtype or anatomy.dtype, "device": anatomy.device}
        rows = [(one.kv_heads, one.head_size) if one.kv_heads else (one.head_size,) for one in self.layers]
        self.keys = [torch.empty(pages, PAGE_SIZE, *row, **kind) for row in rows]
        self.values = [torch.empty_like(keys) for keys in self.keys if keys.ndim == 4]
        """Empty for MLA, whose keys hold the values too."""
        self.block_table = torch.empty(max_batch, pages_for(max_length), dtype=torch.int32, device=anatomy.device)

    def assign(self, batch: int, length: int) -> None:
        """Give each of `batch` requests room for `length` tokens."""
        self.pages_a_request = each = pages_for(length)
        self.block_table.fill_(-1)
        self.block_table[:batch, :each] = torch.arange(batch * each, device=self.block_table.device).view(batch, each)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Pass:
    """Where [B, n] tokens stand and are stored. A layer stores its keys and values at `slots`, then calls `attend`."""

    cache: PagedCache
    positions: Tensor
    slots: Tensor
    layer_outputs: dict[int, Any]
    """Its keys are the layers whose outputs are wanted. The target fills them in."""

    def attend(self, index: int, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Layer `index`'s attention of `q` [B, n, H, D], in the same shape."""
        raise NotImplementedError

    def _arguments(self, index: int, sinks: Tensor | None) -> dict[str, Any]:
        layer = self.cache.layers[index]
        return {"scale": layer.scale, "window": layer.window, "soft_cap": layer.soft_cap, "sinks": sinks}


class TreePass(Pass):
    def __init__(self, cache: PagedCache, tree: Tree, lengths: Tensor, layers: Sequence[int] = ()) -> None:
        self.layer_outputs = dict.fromkeys(layers)
        self.cache, self.tree, self.lengths = cache, tree, lengths
        self.block_table = cache.block_table[: len(lengths)]
        self.positions, self.slots = rkt.tree_slots(tree, self.block_table, lengths, PAGE_SIZE)
        self.plans: dict[object, Any] = {}

    def attend(self, index: int, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        cache, layer = self.cache, self.cache.layers[index]
        if layer not in self.plans:
            self.plans[layer] = rkt.plan_attention(
                self.lengths, self.tree, layer.heads, kv_heads=layer.kv_heads, window=layer.window
            )
        where, plan = (self.block_table, self.lengths, self.tree), self.plans[layer]
        if layer.kv_heads is None:
            return rkt.tree_mla_attention(q, cache.keys[index], *where, scale=layer.scale, plan=plan)
        return rkt.tree_attention(
            q, cache.keys[index], cache.values[index], *where, plan=plan, **self._arguments(index, sinks)
        )


class PromptPass(Pass):
    """The first `length` tokens of the requests `rows`. Shorter prompts are padded at the end, where no token of
    theirs looks, and that padding is overwritten as they grow."""

    def __init__(self, cache: PagedCache, rows: range, length: int, layers: Sequence[int] = ()) -> None:
        self.layer_outputs = dict.fromkeys(layers)
        self.cache, self.rows, self.length = cache, rows, length
        self.block_table = cache.block_table[rows.start : rows.stop]
        self.positions = torch.arange(length, device=self.block_table.device).expand(len(rows), length)
        self.slots = self.block_table[:, :1] * PAGE_SIZE + self.positions

    def attend(self, index: int, q: Tensor, sinks: Tensor | None = None) -> Tensor:
        layer, keys, values = self.cache.layers[index], self.cache.keys[index], self.cache.values[index]
        windowed = layer.window is not None and layer.window < self.length
        if windowed or layer.soft_cap or layer.has_sinks or keys.dtype != q.dtype:
            arguments = {"causal": True, **self._arguments(index, sinks)}
            blocks = [
                rkt.block_attention(q[:, at : at + _BLOCK_TOKENS], keys, values, self.block_table, at, **arguments)
                for at in range(0, self.length, _BLOCK_TOKENS)
            ]
            return torch.cat(blocks, 1)
        heads_first = [tensor.transpose(1, 2) for tensor in (q, self._dense(keys), self._dense(values))]
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, is_causal=True, scale=layer.scale, enable_gqa=True).transpose(1, 2)

    def _dense(self, pool: Tensor) -> Tensor:
        each = self.cache.pages_a_request
        pages = pool[self.rows.start * each : self.rows.stop * each]
        return pages.view(len(self.rows), -1, *pool.shape[2:])[:, : self.length]
