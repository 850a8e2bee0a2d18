"""The fast path: a Llama-like layer as four matrix products, two norms, RoPE with the store, and attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.cache import Pass
from rtkernels.generation.models.anatomy import Anatomy
from rtkernels.generation.models.look_alike import ACTIVATIONS
from rtkernels.generation.models.products import product


class _Merged(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class FusedTarget:
    path = "fused"

    def __init__(self, model: Any, anatomy: Anatomy, interleaved: bool) -> None:
        """`interleaved` says that RoPE turns dimensions 2i and 2i + 1 together, not i and i + R / 2."""
        self.decoder, self.anatomy, self.interleaved = model.model, anatomy, interleaved
        self.head: Callable[[Tensor], Tensor] = functools.partial(_apply, model.lm_head)
        self.activation = ACTIVATIONS[model.config.hidden_act]
        self.layers = list(self.decoder.layers)
        self.qkv = [_merge([one.self_attn.q_proj, one.self_attn.k_proj, one.self_attn.v_proj]) for one in self.layers]
        self.gate_up = [_merge([one.mlp.gate_proj, one.mlp.up_proj]) for one in self.layers]

    def reserve(self, positions: int) -> None:
        """Make the RoPE table with the model's own module, which knows its scaling."""
        rows = torch.arange(positions, device=self.anatomy.device).clamp(max=self.anatomy.max_length - 1)
        like = torch.empty(0, device=self.anatomy.device)
        self.decoder.rotary_emb(like, rows[None, :1])  # which resets a dynamic one
        cos, sin = self.decoder.rotary_emb(like, rows[None])
        self.cos_sin = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)

    def hidden_states(self, tokens: Tensor, attention: Pass) -> Tensor:
        residual = self.decoder.embed_tokens(tokens)
        x = _norm(self.layers[0].input_layernorm, residual)
        following = [*(layer.input_layernorm for layer in self.layers[1:]), self.decoder.norm]
        next_weights = [*(qkv.weight for qkv in self.qkv[1:]), None]
        for index, (layer, next_norm) in enumerate(zip(self.layers, following, strict=True)):
            o, gate_up, down = layer.self_attn.o_proj, self.gate_up[index], layer.mlp.down_proj
            q = self._store_keys(index, product(x, *self.qkv[index], then=o.weight), attention)
            x = _apply(o, attention.attend(index, q).flatten(2), then=gate_up.weight)
            x = _norm(layer.post_attention_layernorm, x, residual)
            x = _apply(down, product(x, *gate_up, self.activation, then=down.weight), then=next_weights[index])
            x = _norm(next_norm, x, residual)
            if index in attention.layer_outputs:  # as transformers gives them: the last one after the final norm
                attention.layer_outputs[index] = x if layer is self.layers[-1] else residual.clone()
        return x

    def logits(self, tokens: Tensor, attention: Pass) -> Tensor:
        return self.head(self.hidden_states(tokens, attention))

    def _store_keys(self, index: int, qkv: Tensor, attention: Pass) -> Tensor:
        """Norm and rotate, store the keys and values, and return the queries."""
        cache, shape, module = attention.cache, self.anatomy.layers[index], self.layers[index].self_attn
        q, k, v = qkv.unflatten(-1, (-1, shape.head_size)).split([shape.heads, *[cache.keys[index].shape[2]] * 2], 2)
        norms = {}
        if hasattr(module, "q_norm"):
            norms = {
                "q_weight": module.q_norm.weight,
                "k_weight": module.k_norm.weight,
                "eps": module.q_norm.variance_epsilon,
            }
        where = (self.cos_sin, attention.positions, attention.slots, cache.keys[index], cache.values[index])
        return rkt.rope_store_kv(q, k, v, *where, interleaved=self.interleaved, **norms)


def _apply(linear: Any, x: Tensor, then: Tensor | None = None) -> Tensor:
    return product(x, linear.weight, linear.bias, then=then)


def _norm(module: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return rkt.add_rms_norm(x, module.weight, residual=residual, eps=module.variance_epsilon)


def _merge(projections: Sequence[Any]) -> _Merged:
    weights, biases = [one.weight for one in projections], [one.bias for one in projections]
    with torch.inference_mode(weights[0].is_inference()):  # a parameter must stay the kind of tensor that it was
        return _Merged(_join(weights), None if biases[0] is None else _join(biases))


def _join(parameters: Sequence[Any]) -> Tensor:
    """One tensor of all their rows. The parameters become views of it, so no weight is held twice."""
    first, rows = parameters[0].data, [len(one) for one in parameters]
    if first.untyped_storage().nbytes() == sum(one.nbytes for one in parameters) and not first.storage_offset():
        whole = first.new_empty(0).set_(first.untyped_storage()).view(sum(rows), *first.shape[1:])
        if all(one.is_set_to(part) for one, part in zip(parameters, whole.split(rows), strict=True)):
            return whole  # an earlier Generator joined them
    whole = torch.cat([one.data for one in parameters])
    for one, part in zip(parameters, whole.split(rows), strict=True):
        one.data = part
    return whole
