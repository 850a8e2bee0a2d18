"""Whether a model is built like Llama, and so may take the fused path.

Comparing outputs can't settle that: a cap or a clip may do nothing to a short probe. So each module's `forward` may
use only the names that the same module uses in the four architectures below. A multiplier, a cap or a switch is a
new name.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from rtkernels.generation.models.anatomy import Anatomy

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

_KNOWN = {"Llama": modeling_llama, "Mistral": modeling_mistral, "Qwen2": modeling_qwen2, "Qwen3": modeling_qwen3}
_MOST_HIDDEN_SIZE = 16384


def _names(kind: type[Any]) -> set[str]:
    return set(inspect.unwrap(kind.forward).__code__.co_names)


_KNOWN_NAMES = {
    role: set().union(*(_names(getattr(source, prefix + role)) for prefix, source in _KNOWN.items()))
    for role in ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm")
}


def differences(model: Any, anatomy: Anatomy) -> Iterator[str]:
    """The reasons why it can't, the most telling first."""
    try:
        for role, module in _parts(model):
            kind = type(module)
            if role in _KNOWN_NAMES:
                if new := _names(kind) - _KNOWN_NAMES[role]:
                    yield f"{kind.__name__} uses {', '.join(sorted(new))}"
            elif kind is not getattr(torch.nn, role):
                yield f"it has a {kind.__name__} where Llama has a {role}"
            for weight in module.parameters(recurse=False):
                if type(weight) is not torch.nn.Parameter or weight.dtype != anatomy.dtype:
                    yield f"a {kind.__name__} has weights that aren't plain {anatomy.dtype}"
        for module in model.modules():
            hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
            if "forward" in vars(module) or any(not _is_transformers_own(hook) for hook in hooks):
                yield f"a {type(module).__name__} has a hook"
        yield from _differences_of_size(model, anatomy)
    except AttributeError as missing:
        yield f"{type(missing.obj).__name__} has no {missing.name}"


def _differences_of_size(model: Any, anatomy: Anatomy) -> Iterator[str]:
    config = model.config
    if config.hidden_act not in ACTIVATIONS:
        yield f"its activation is {config.hidden_act}"
    if config.hidden_size % 8 or config.intermediate_size % 8 or config.hidden_size > _MOST_HIDDEN_SIZE:
        yield f"its widths are {config.hidden_size} and {config.intermediate_size}"
    if len(anatomy.layers) != len(model.model.layers):
        yield "it doesn't run each layer once"
    for shape, layer in zip(anatomy.layers, model.model.layers, strict=False):
        attention = layer.self_attn
        if attention.head_dim != shape.head_size:
            yield f"its heads are {attention.head_dim} wide"
        if len({one.bias is None for one in (attention.q_proj, attention.k_proj, attention.v_proj)}) > 1:
            yield "only some of its projections have a bias"
        if hasattr(attention, "q_norm") and attention.q_norm.weight.shape != (attention.head_dim,):
            yield "its QK-norm spans several heads"


def _parts(model: Any) -> Iterator[tuple[str, Any]]:
    yield "ForCausalLM", model
    yield "Model", model.model
    yield from [("Embedding", model.model.embed_tokens), ("RMSNorm", model.model.norm), ("Linear", model.lm_head)]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield from [("DecoderLayer", layer), ("Attention", attention), ("MLP", mlp)]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        yield from (("RMSNorm", norm) for norm in norms)
        yield from (("Linear", getattr(attention, f"{name}_proj")) for name in "qkvo")
        yield from (("Linear", getattr(mlp, f"{name}_proj")) for name in ("gate", "up", "down"))


def _is_transformers_own(hook: Any) -> bool:
    """It leaves hooks behind once it has been asked for hidden states. They do nothing otherwise."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"
