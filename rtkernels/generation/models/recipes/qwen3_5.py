"""Qwen3.5 and later: three layers of Gated DeltaNet to each of gated attention."""

import functools
from typing import Any

from rtkernels.generation.models.layers import RmsNorm, Sublayer
from rtkernels.generation.models.mixers import GatedAttention, GatedDeltaNet
from rtkernels.generation.models.recipes.llama import LLAMA, eps_of, normed_attention, rms_norm
from rtkernels.generation.models.recipes.tables import (
    KNOWN,
    MIXERS,
    NORMS,
    NoRecipeError,
    Wiring,
    are_plain,
    projection_of,
    register,
    required,
)
from rtkernels.ops.layers.gate_heads import MAX_HEAD_SIZE


def _gated_delta_net(module: Any, wiring: Wiring) -> Sublayer:
    conv, norm = module.conv1d, module.norm
    required(KNOWN, conv), required(KNOWN, norm)
    if not are_plain(conv.weight, module.A_log, module.dt_bias, norm.weight):
        raise NoRecipeError(f"a {type(module).__name__} has weights of several types")
    if conv.bias is not None or module.activation not in ("silu", "swish") or module.head_v_dim > MAX_HEAD_SIZE:
        raise NoRecipeError(f"a {type(module).__name__} has an unusual convolution or head size")
    return GatedDeltaNet(
        next(wiring.recurrent),
        projection_of(module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b),
        conv.weight.detach()[:, 0],
        module.A_log,
        module.dt_bias,
        RmsNorm(norm.weight, eps_of(norm)),
        projection_of(module.out_proj),
    )


QWEN3_5 = {name: LLAMA[name] for name in ("MLP", "DecoderLayer", "ForCausalLM")} | {
    "RMSNorm": (NORMS, functools.partial(rms_norm, weight_offset=1)),
    "RMSNormGated": (KNOWN, True),
    "Attention": (MIXERS, functools.partial(normed_attention, kind=GatedAttention)),
    "GatedDeltaNet": (MIXERS, _gated_delta_net),
    "TextRotaryEmbedding": LLAMA["RotaryEmbedding"],
    "TextModel": LLAMA["Model"],
}

register("qwen3_5", "Qwen3_5", QWEN3_5)
