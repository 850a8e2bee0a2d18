"""The MLA path: DeepSeek-V2's and V3's own layers, with absorbed attention over a cache of latents.

Kimi K2 has V3's architecture.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.cache import Pass, PromptPass
from rtkernels.generation.models.anatomy import Anatomy
from rtkernels.generation.models.general import GeneralTarget
from rtkernels.generation.models.interface import attending_with
from rtkernels.reference.kv import LATENT_WIDTH, ROPE_WIDTH

_CLASSES = ("DeepseekV2Attention", "DeepseekV3Attention")
_MOST_HEADS = 128


def latent_modules(model: Any, anatomy: Anatomy) -> list[Any]:
    """The model's attention modules, if our MLA kernels can stand in for all of them."""
    modules = [
        one
        for one in model.modules()
        if type(one).__name__ in _CLASSES
        and type(one).__module__.startswith("transformers.models.")
        and (one.kv_lora_rank, one.qk_rope_head_dim) == (LATENT_WIDTH, ROPE_WIDTH)
        and one.num_heads <= _MOST_HEADS
        and getattr(one.config, "rope_interleave", True)
        and type(one.kv_b_proj) is torch.nn.Linear
        and "forward" not in vars(one)
    ]
    return modules if len(modules) == len(anatomy.layers) else []


class LatentTarget(GeneralTarget):
    path = "mla"

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        layers = [one._replace(kv_heads=None, head_size=LATENT_WIDTH + ROPE_WIDTH) for one in anatomy.layers]
        super().__init__(model, dataclasses.replace(anatomy, layers=layers))
        self.modules = latent_modules(model, anatomy)

    def reserve(self, positions: int) -> None:
        """The model's own frequencies hold YaRN's interpolation, and its modules' `scaling` the rest."""
        rope = self.model.get_decoder().rotary_emb
        angles = (
            torch.arange(positions, device=self.anatomy.device)[:, None]
            * rope.original_inv_freq.to(rope.inv_freq).float()
        )
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], -1) * rope.attention_scaling

    @contextlib.contextmanager
    def _attending(self, attention: Pass) -> Iterator[None]:
        turns = torch.complex(*self.cos_sin[attention.positions][:, :, None].chunk(2, -1))
        with attending_with(self.model, _dense_attention):
            try:
                for index, module in enumerate(self.modules):
                    module.forward = functools.partial(self._forward, index, attention, turns)
                yield
            finally:
                for module in self.modules:
                    vars(module).pop("forward", None)

    def _forward(self, index: int, attention: Pass, turns: Tensor, hidden_states: Tensor, **kwargs: Any) -> Any:
        """`turns` are each token's rotations, as complex numbers."""
        module, x = self.modules[index], hidden_states
        norm, where = module.kv_a_layernorm, (attention.positions, attention.slots, attention.cache.keys[index])
        rkt.store_mla_kv(module.kv_a_proj_with_mqa(x), norm.weight, self.cos_sin, *where, eps=norm.variance_epsilon)
        if isinstance(attention, PromptPass):  # with many queries, expanding the keys is the cheaper form
            return type(module).forward(module, hidden_states=x, **kwargs)

        # The keys' up-projection is absorbed into the queries, and the values' is applied to the output.
        heads, plain = module.num_heads, module.qk_nope_head_dim
        w_k, w_v = module.kv_b_proj.weight.view(heads, -1, LATENT_WIDTH).split([plain, module.v_head_dim], 1)
        q = (
            module.q_proj(x)
            if module.q_lora_rank is None
            else module.q_b_proj(module.q_a_layernorm(module.q_a_proj(x)))
        )
        q_plain, q_rope = q.unflatten(-1, (heads, -1)).split([plain, ROPE_WIDTH], -1)
        turned = torch.view_as_real(torch.view_as_complex(q_rope.float().unflatten(-1, (-1, 2))) * turns).flatten(-2)
        q = torch.cat([torch.einsum("bnhd,hdc->bnhc", q_plain, w_k), turned.to(q.dtype)], -1)
        o = attention.attend(index, q.contiguous())
        return module.o_proj(torch.einsum("bnhc,hdc->bnhd", o, w_v).flatten(2)), None


def _dense_attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, scaling: float, **__: Any) -> Tensor:
    """SDPA's fused kernels want values as wide as the keys."""
    wide = torch.nn.functional.pad(v, (0, max(k.shape[-1] - v.shape[-1], 0)))
    o = torch.nn.functional.scaled_dot_product_attention(q, k, wide, is_causal=True, scale=scaling)
    return o[..., : v.shape[-1]].transpose(1, 2)
