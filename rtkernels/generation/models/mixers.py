"""The parts of a layer in which tokens meet. `state` is a mixer's place among a pass's states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.models.indexer import Indexer, SharedChoice
from rtkernels.generation.models.layers import Norm, RmsNorm
from rtkernels.generation.models.projections import Projection
from rtkernels.generation.models.query_scales import growing_scales
from rtkernels.generation.models.rope import AngleTables
from rtkernels.generation.state.passes import Pass
from rtkernels.reference.kv import ROPE_WIDTH


class Attention:
    """Grouped-query attention with RoPE.

    `qkv` gives queries, keys and values, or only queries if another layer fills the state. `head_norms` are for as many
    of those as it has. `interleaved` turns dimensions 2i and 2i + 1 together, not i and i + R / 2.
    """

    def __init__(
        self,
        state: int,
        angles: AngleTables,
        qkv: Projection,
        o: Projection,
        head_norms: Sequence[Norm] = (),
        interleaved: bool = False,
    ) -> None:
        self.state, self.angles, self.first, self.o = state, angles, qkv, o
        self.exact = all(one.exact for one in (qkv, o, *head_norms))
        self.norms, self.options = dict(enumerate(head_norms)), dict[str, Any](interleaved=interleaved)
        rotated = [norm for norm in head_norms[:2] if isinstance(norm, RmsNorm)]
        if rotated and len(rotated) == len(head_norms[:2]) and rotated[0][1:] == rotated[-1][1:]:  # RoPE takes these
            self.options |= {"eps": rotated[0].eps, "weight_offset": rotated[0].weight_offset}
            self.options |= {f"{name}_weight": norm.weight for name, norm in zip("qk", rotated, strict=False)}
            self.norms = dict(enumerate(head_norms[2:], 2))

    def __call__(self, x: Tensor, at: Pass, then: Projection | None) -> Tensor:
        return self.o(self.attend(at, *self.first(x, self.o)).flatten(2), then)[0]

    def store(self, x: Tensor, at: Pass) -> None:
        """Cache the tokens, and mix none."""
        self.rotate(at, *self.split(at, *self.first(x)))

    def attend(self, at: Pass, *projected: Tensor) -> Tensor:
        return at.mix(at.states[self.state], self.rotate(at, *self.split(at, *projected)))

    def split(self, at: Pass, *projected: Tensor) -> Sequence[Tensor]:
        """Queries, keys and values."""
        return projected

    def rotate(self, at: Pass, *projected: Tensor) -> Tensor:
        """From the projections' results [B, n, heads x D] to the rotated queries [B, n, H, D]. It stores the rest."""
        state = at.states[self.state]
        heads = [one.view(*one.shape[:2], -1, state.layer.head_size) for one in projected]
        for index, norm in self.norms.items():
            heads[index] = norm(heads[index])
        if len(heads) == 1:
            return rkt.rope(heads[0], self.angles.cos_sin, at.positions, **self.options)
        return state.rotate_and_store(at, *heads, self.angles.cos_sin, **self.options)


class JoinedAttention(Attention):
    """One weight gives queries, keys and values, as in Phi-3."""

    def split(self, at: Pass, *projected: Tensor) -> Sequence[Tensor]:
        layer = at.states[self.state].layer
        widths = [heads * layer.head_size for heads in (layer.heads, layer.kv_heads, layer.kv_heads)]
        return [*projected[0].split(widths, -1)]


class TiedAttention(Attention):
    """One weight gives both keys and values, as in the global layers of the larger Gemma 4."""

    def split(self, at: Pass, *projected: Tensor) -> Sequence[Tensor]:
        return *projected, projected[-1]


class GatedAttention(Attention):
    """Each query is followed by a gate for its head's result, as in Qwen3.5."""

    def attend(self, at: Pass, *projected: Tensor) -> Tensor:
        return rkt.gate_heads(super().attend(at, *projected), self._halves(at, projected[0])[1])

    def split(self, at: Pass, *projected: Tensor) -> Sequence[Tensor]:
        return self._halves(at, projected[0])[0], *projected[1:]

    def _halves(self, at: Pass, both: Tensor) -> Sequence[Tensor]:
        return [*both.unflatten(-1, (at.states[self.state].layer.heads, 2, -1)).unbind(-2)]


class GatedDeltaNet(NamedTuple):
    state: int
    """Its convolution's, which its recurrence's follows."""
    first: Projection
    """Queries, keys and values as one; the output's gate; a; and b."""
    filters: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: RmsNorm
    out: Projection

    @property
    def exact(self) -> bool:
        return self.first.exact and self.out.exact

    def __call__(self, x: Tensor, at: Pass, then: Projection | None) -> Tensor:
        (joined, z, a, b), (tail, matrix) = self.first(x, self.out), at.states[self.state : self.state + 2]
        g, beta = rkt.delta_gates(a, b, self.a_log, self.dt_bias)
        key_width, layer = (joined.shape[-1] - z.shape[-1]) // 2, matrix.layer
        q, k, v = at.mix(tail, joined, self.filters, None, "silu").split([key_width, key_width, z.shape[-1]], -1)
        q, k = (one.unflatten(-1, (-1, layer.key_size)) for one in (q, k))
        v, z = (one.unflatten(-1, (-1, layer.value_size)) for one in (v, z))
        mixed = at.mix(matrix, q, k, v, g[..., None], beta)
        gated = rkt.gate_heads(mixed, z, activation="silu", weight=self.norm.weight, eps=self.norm.eps)
        return self.out(gated.flatten(2), then)[0]


class LatentAttention(NamedTuple):
    state: int
    angles: AngleTables
    first: Projection
    """Queries, or their low-rank form, and latents."""
    queries: tuple[Norm, Projection] | None
    """From that form."""
    latent_norm: RmsNorm
    expansion: Tensor
    """From a latent to each head's key and value."""
    o: Projection
    growth: tuple[float, int] | None = None
    """Mistral 4 scales queries by their positions."""
    indexer: Indexer | SharedChoice | None = None

    @property
    def exact(self) -> bool:
        return all(one.exact for one in (self.first, self.o, self.indexer, *(self.queries or ())) if one)

    def store(self, x: Tensor, at: Pass) -> Tensor:
        """Cache the tokens. Returns the queries as first projected."""
        q, latents = self.first(x, self.queries[1] if self.queries else self.o)
        at.states[self.state].store(at, latents, self.latent_norm.weight, self.latent_norm.eps, self.angles.cos_sin)
        return q

    def __call__(self, x: Tensor, at: Pass, then: Projection | None) -> Tensor:
        q, state, cos_sin = self.store(x, at), at.states[self.state], self.angles.cos_sin
        if self.queries:
            (q,) = self.queries[1](low_rank := self.queries[0](q), self.o)
        if self.growth:
            q = q * growing_scales(at.positions, *self.growth)[..., None].to(q.dtype)
        heads = q.unflatten(-1, (state.layer.heads, -1))
        q_plain, q_rope = heads[..., :-ROPE_WIDTH], heads[..., -ROPE_WIDTH:]
        w_k, w_v = self.expansion.unflatten(0, (state.layer.heads, -1)).tensor_split([q_plain.shape[-1]], 1)
        turned = rkt.rope(q_rope, cos_sin, at.positions, interleaved=True)
        if self.indexer:
            mixed = state.attend_to(self.indexer(x, low_rank, at), q_plain, turned, w_k, w_v)
        else:
            mixed = at.mix(state, q_plain, turned, w_k, w_v)
        return self.o(mixed.flatten(2), then)[0]
