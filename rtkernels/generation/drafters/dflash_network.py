"""DFlash's network on our kernels: Qwen3 layers whose cached keys and values come from the target's hidden states."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

import rtkernels.torch as rkt
from rtkernels.generation.drafters.dflash_checkpoint import DFlashConfig
from rtkernels.generation.models.look_alike import ACTIVATIONS
from rtkernels.generation.models.products import product
from rtkernels.ops.tree.build_tree_from_pairs import MAX_WIDTH


class Places(NamedTuple):
    """Where [B, n] tokens stand, and where they are stored. Slot -1 is nowhere."""

    positions: Tensor
    slots: Tensor


class _Weights:
    """A checkpoint's tensors below one prefix, copied to where the target is."""

    def __init__(self, tensors: Mapping[str, Tensor], model: Any, prefix: str = "") -> None:
        self.tensors, self.model, self.prefix = tensors, model, prefix

    def below(self, name: str) -> "_Weights":
        return _Weights(self.tensors, self.model, f"{self.prefix}{name}.")

    def get(self, *names: str) -> Tensor:
        """Several are joined by rows."""
        parts = [self.tensors[self.prefix + name].detach().to(self.model.device, self.model.dtype) for name in names]
        return torch.cat(parts)

    def projection(self, *names: str) -> tuple[Tensor, Tensor | None]:
        """`linear`'s weight and bias."""
        has_bias = f"{self.prefix}{names[0]}.bias" in self.tensors
        weight = self.get(*(f"{name}.weight" for name in names))
        return weight, self.get(*(f"{name}.bias" for name in names)) if has_bias else None


class _Convolutions:
    """DFlash 2 has a causal convolution along the block before each sublayer, and another after it. A tap is a weight
    for each channel, plus one for each group of channels that is worked out from the sublayer's input."""

    def __init__(self, config: DFlashConfig, weights: _Weights) -> None:
        self.fixed = weights.get("base_kernel").unflatten(-1, (-1, config.group_size))  # [2, taps, groups, group_size]
        self.projection = weights.get("kernel_projection.weight")

    def taps(self, x: Tensor) -> tuple[Tensor, ...]:
        """Those before and those after, each [B, n, taps, hidden]."""
        varying = linear(x, self.projection).unflatten(-1, (*self.fixed.shape[:3], 1))
        return tuple((self.fixed + varying).flatten(-2).unbind(2))


def _convolve(x: Tensor, taps: Tensor | None) -> Tensor:
    if taps is None:
        return x
    result = x * taps[:, :, 0]
    for back in range(1, taps.shape[2]):
        result[:, back:].addcmul_(x[:, :-back], taps[:, back:, back])
    return result


class _Layer:
    keys: Tensor
    values: Tensor

    def __init__(self, config: DFlashConfig, index: int, weights: _Weights) -> None:
        self.sizes, self.attention = config.qwen3, config.attention(index)
        self.attention_norm = weights.get("input_layernorm.weight")
        self.q_norm, self.k_norm = weights.get("self_attn.q_norm.weight"), weights.get("self_attn.k_norm.weight")
        self.qkv = weights.below("self_attn").projection("q_proj", "k_proj", "v_proj")
        self.kv = [one if one is None else one[self.sizes.num_attention_heads * len(self.q_norm) :] for one in self.qkv]
        self.o = weights.projection("self_attn.o_proj")
        self.mlp_norm = weights.get("post_attention_layernorm.weight")
        self.gate_up = weights.get("mlp.gate_proj.weight", "mlp.up_proj.weight")
        self.down = weights.get("mlp.down_proj.weight")
        self.attention_conv, self.mlp_conv = (
            _Convolutions(config, weights.below(name)) if config.is_dflash2 else None
            for name in ("attention_conv", "mlp_conv")
        )

    def store_context(self, context: Tensor, cos_sin: Tensor, places: Places) -> None:
        k, v = product(context, *self.kv).unflatten(-1, (2, -1, self.sizes.head_dim)).unbind(2)
        self._rotate_and_store(k[:, :, :1], k, v, cos_sin, places)  # the context has no queries, so a key stands in

    def attend(self, x: Tensor, cos_sin: Tensor, places: Places, block_table: Tensor, lengths: Tensor) -> Tensor:
        before, after = self.attention_conv.taps(x) if self.attention_conv else (None, None)
        heads = product(_convolve(x, before), *self.qkv).unflatten(-1, (-1, self.sizes.head_dim))
        q, k, v = heads.split([self.sizes.num_attention_heads, *[self.sizes.num_key_value_heads] * 2], 2)
        q = self._rotate_and_store(q, k, v, cos_sin, places)
        attended = rkt.block_attention(q, self.keys, self.values, block_table, lengths, **self.attention)
        return _convolve(product(attended.flatten(2), *self.o), after)

    def mlp(self, x: Tensor) -> Tensor:
        before, after = self.mlp_conv.taps(x) if self.mlp_conv else (None, None)
        gated = product(_convolve(x, before), self.gate_up, activation=ACTIVATIONS[self.sizes.hidden_act])
        return _convolve(product(gated, self.down), after)

    def _rotate_and_store(self, q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, places: Places) -> Tensor:
        norms = {"q_weight": self.q_norm, "k_weight": self.k_norm, "eps": self.sizes.rms_norm_eps}
        return rkt.rope_store_kv(q, k, v, cos_sin, *places, self.keys, self.values, **norms)


class Selector:
    """DFlash 2 adds to a candidate's logit a low-rank product of it, the token before it and the hidden state."""

    def __init__(self, config: DFlashConfig, weights: _Weights) -> None:
        self.candidates = min(config.candidates, MAX_WIDTH)
        self.projection = weights.get("hidden_projection.weight")
        self.predecessors, self.successors = weights.get("predecessor_codebook"), weights.get("successor_codebook")

    def pairs(self, hidden: Tensor, logits: Tensor, roots: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """`build_tree_from_pairs`'s log-probs [B, L, K, K] and tokens [B, L, K]."""
        alone, tokens = rkt.topk_log_probs(logits, self.candidates)
        tokens = tokens.clamp(0, len(self.successors) - 1)
        previous = torch.cat([roots[:, None, None].expand(-1, 1, self.candidates), tokens[:, :-1]], 1)
        queries = embedding(previous, self.predecessors) * linear(hidden, self.projection)[:, :, None]
        scores = alone[:, :, None] + queries.float() @ embedding(tokens, self.successors).float().mT
        log_probs = (scores / temperature[:, None, None, None]).log_softmax(-1)
        return log_probs.nan_to_num(-torch.inf, neginf=-torch.inf), tokens


class Network:
    """It borrows the target's embedding and head."""

    cos_sin: Tensor

    def __init__(self, config: DFlashConfig, tensors: Mapping[str, Tensor], model: Any) -> None:
        self.config, self.model, weights = config, model, _Weights(tensors, model)
        self.fc, self.context_norm = weights.get("fc.weight"), weights.get("hidden_norm.weight")
        self.layers = [_Layer(config, i, weights.below(f"layers.{i}")) for i in range(config.qwen3.num_hidden_layers)]
        self.final_norm = weights.get("norm.weight")
        self.selector = Selector(config, weights.below("candidate_selector")) if config.is_dflash2 else None

    def allocate(self, pages: int, page_size: int, positions: int) -> list[Tensor]:
        """Make the cache and the RoPE table, and return their memory."""
        sizes, device = self.config.qwen3, self.fc.device
        cache = self.fc.new_zeros(len(self.layers), 2, pages, page_size, sizes.num_key_value_heads, sizes.head_dim)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            layer.keys, layer.values = keys, values
        rope, like = Qwen3RotaryEmbedding(sizes).to(device), torch.empty(0, dtype=torch.float32, device=device)
        cos, sin = rope(like, torch.arange(positions, device=device)[None])
        self.cos_sin = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
        return [cache, self.cos_sin]

    def store_context(self, target_states: Tensor, places: Places) -> None:
        """Every layer makes its keys and values from the same mix of the target's layers."""
        context = self._norm(product(target_states.to(self.fc.dtype), self.fc), self.context_norm)
        for layer in self.layers:
            layer.store_context(context, self.cos_sin, places)

    def hidden_states(self, block: Tensor, places: Places, block_table: Tensor, lengths: Tensor) -> Tensor:
        """[B, n, hidden] for the tokens `block` [B, n], which follow `lengths` [B] tokens of context."""
        residual = embedding(block, self.model.get_input_embeddings().weight.detach())
        if self.config.embedding_scale != 1:
            residual *= self.config.embedding_scale
        x = self._norm(residual, self.layers[0].attention_norm)
        following = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        for layer, next_norm in zip(self.layers, following, strict=True):
            x = self._norm(layer.attend(x, self.cos_sin, places, block_table, lengths), layer.mlp_norm, residual)
            x = self._norm(layer.mlp(x), next_norm, residual)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        logits, scale, cap = self.model.get_output_embeddings()(hidden), self.config.logit_scale, self.config.logit_cap
        if cap > 0:
            return torch.tanh(logits * (scale / cap)) * cap
        return logits if scale == 1 else logits * scale

    def _norm(self, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> Tensor:
        return rkt.add_rms_norm(x, weight, residual=residual, eps=self.config.qwen3.rms_norm_eps)
