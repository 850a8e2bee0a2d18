"""The state of multi-head latent attention (MLA): one latent and one rotated key for each token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import rtkernels.torch as rkt
from rtkernels.generation.state.blocks import in_blocks
from rtkernels.generation.state.index_keys import IndexKeys
from rtkernels.generation.state.memory import PAGE_SIZE, Row, gather, pages_for
from rtkernels.generation.state.passes import SHORT_CHUNK, Chosen, Pass, PromptPass, TreePass
from rtkernels.reference.kv import LATENT_WIDTH, ROPE_WIDTH

RANKS = (LATENT_WIDTH // 2, LATENT_WIDTH)
"""A narrower latent than the kernels' ends in zeros."""


class LatentLayer(NamedTuple):
    heads: int
    scale: float
    splits_pairs: bool
    """Whether transformers caches a rotated key as its even values and then its odd ones. We leave them in order."""
    rank: int = LATENT_WIDTH
    head_size: int = LATENT_WIDTH + ROPE_WIDTH
    window: None = None
    has_index: bool = False

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        return (1, self.rank), (1, ROPE_WIDTH)

    def rows(self, dtype: Any) -> list[Row]:
        return [Row((self.head_size,), dtype), *[IndexKeys.row(dtype)] * self.has_index]

    def state(self, pool: int | None, *arrays: Tensor) -> "Latents":
        return Latents(self, *arrays)


class Latents:
    """Queries come as a plain and a rotated part, [B, n, H, ...]. `w_k` and `w_v`, [H, D, rank], expand a latent."""

    def __init__(self, layer: LatentLayer, latents: Tensor, index_keys: Tensor | None = None) -> None:
        self.layer, self.latents = layer, latents
        self.index = None if index_keys is None else IndexKeys(index_keys)
        self.page_stride = latents.stride(0) // layer.head_size
        """In tokens, as other arrays lie between its pages."""

    def store(self, at: Pass, x: Tensor, norm_weight: Tensor, eps: float, cos_sin: Tensor) -> None:
        if (rank := self.layer.rank) < LATENT_WIDTH:  # twice over, it has the same mean square
            x, norm_weight = torch.cat([x[..., :rank], x], -1), _widened(norm_weight)
        rkt.store_mla_kv(x, norm_weight, cos_sin, at.positions, at.slots[None], self.latents, eps=eps)

    def extend(self, at: PromptPass, q_plain: Tensor, q_rope: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        """With many queries it is cheaper to expand the keys and values."""
        assert at.start is not None
        count = q_plain.shape[1]
        pages = at.tables[None][:, : pages_for(at.start + count)]
        if at.is_short:  # each token is decoded as a request of its own
            lengths = (at.lengths[:, None] + torch.arange(count, device=pages.device)).flatten()
            return self._each_alone(q_plain, q_rope, w_k, w_v, self.latents, pages.repeat_interleave(count, 0), lengths)
        q, stored = torch.cat([q_plain, q_rope], -1).transpose(1, 2), gather(self.latents, pages)
        latents, k_rope = stored.flatten(1, 2)[:, : at.start + count].to(q.dtype).split([LATENT_WIDTH, ROPE_WIDTH], -1)
        k_plain, v = (torch.einsum("btc,hdc->bhtd", latents[..., : self.layer.rank], weight) for weight in (w_k, w_v))
        k = torch.cat([k_plain, k_rope[:, None].expand(-1, self.layer.heads, -1, -1)], -1)
        wide = pad(v, (0, max(k.shape[-1] - v.shape[-1], 0)))  # torch's fused kernels want values as wide as the keys
        o = _causal_attention(q, k, wide, self.layer.scale)
        return o[..., : v.shape[-1]].transpose(1, 2)

    def verify(self, at: TreePass, q_plain: Tensor, q_rope: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        return self._absorbed(q_plain, q_rope, w_k, w_v, self.latents, at.tables[None], at.lengths, at.tree)

    def attend_to(self, chosen: Chosen, q_plain: Tensor, q_rope: Tensor, w_k: Tensor, w_v: Tensor) -> Tensor:
        """A query's chosen tokens are a text of its own, on pages of one token."""
        width, tokens = self.layer.head_size, (len(self.latents) - 1) * self.page_stride + PAGE_SIZE
        pages, parts = self.latents.as_strided((tokens, 1, width), (width, width, 1)), []
        for plain, rope, slots, lasts in zip(
            *(one.split(SHORT_CHUNK, 1) for one in (q_plain, q_rope, *chosen)), strict=True
        ):
            parts.append(self._each_alone(plain, rope, w_k, w_v, pages, slots.flatten(0, 1), lasts.flatten()))
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def write(self, slots: Tensor, first: Tensor, second: Tensor) -> None:
        rotated = second.unflatten(-1, (2, -1)).mT.flatten(-2) if self.layer.splits_pairs else second
        rows = torch.cat([_widened(first[0]), rotated[0]], -1).to(self.latents.dtype)
        self.latents.view(torch.uint8)[slots // PAGE_SIZE, slots % PAGE_SIZE] = rows.view(torch.uint8)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        rows = gather(self.latents, slots // PAGE_SIZE, slots % PAGE_SIZE)[:, None]
        latents, rotated = rows[..., : self.layer.rank], rows[..., LATENT_WIDTH:]
        return latents, rotated.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.layer.splits_pairs else rotated

    def _each_alone(
        self, q_plain: Tensor, q_rope: Tensor, w_k: Tensor, w_v: Tensor, pages: Tensor, tables: Tensor, lengths: Tensor
    ) -> Tensor:
        roots = rkt.tree_from_parents(zeros := tables.new_zeros(len(lengths), 1), zeros - 1)
        plain, rope = (one.flatten(0, 1)[:, None] for one in (q_plain, q_rope))
        return self._absorbed(plain, rope, w_k, w_v, pages, tables, lengths, roots).unflatten(0, q_plain.shape[:2])[
            :, :, 0
        ]

    def _absorbed(self, q_plain: Tensor, q_rope: Tensor, w_k: Tensor, w_v: Tensor, *paged: Any) -> Tensor:
        """The keys' expansion is absorbed into the queries, and the values' is applied to the output."""
        q = torch.cat([_widened(_times_each_head(q_plain, w_k)), q_rope], -1)
        o = rkt.tree_mla_attention(q, *paged, scale=self.layer.scale, exact=True)
        return _times_each_head(o[..., : self.layer.rank], w_v.mT)


def _widened(latents: Tensor) -> Tensor:
    return pad(latents, (0, lacking)) if (lacking := LATENT_WIDTH - latents.shape[-1]) else latents


def _times_each_head(x: Tensor, weights: Tensor) -> Tensor:
    """From [B, n, H, D] and [H, D, C] to [B, n, H, C]."""
    (result,) = in_blocks(lambda block: [torch.einsum("thd,hdc->thc", block, weights)], x.flatten(0, 1))
    return result.unflatten(0, x.shape[:2])


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The queries are the last of the keys' tokens. Left to choose, torch takes cuDNN, which plans anew for every
    length; the switch against that is the whole process's."""
    if q.is_cuda:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=scale)[0]
    visible = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return scaled_dot_product_attention(q, k, v, visible, scale=scale)
