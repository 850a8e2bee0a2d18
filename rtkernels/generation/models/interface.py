"""Standing in for a model's attention function, through transformers' AttentionInterface."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import CacheLayerMixin
from transformers.generation import GenerateDecoderOnlyOutput

from rtkernels.generation.models.query_scales import leave_query_scales
from rtkernels.generation.models.recurrent import redirect_recurrence
from rtkernels.generation.models.shadow import shadow_of

CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
"""What this transformers calls its cache."""

_UNMASKED, _MASKED = "rtkernels", "rtkernels_masked"
"""transformers builds masks only for a name that has a mask function."""

listener: ContextVar[Any] = ContextVar("listener")
"""Whoever is running a shadow in this thread."""


def _attention(*args: Any, **kwargs: Any) -> tuple[Any, None]:
    return listener.get().attend(*args, **kwargs), None


AttentionInterface.register(_UNMASKED, _attention)
AttentionInterface.register(_MASKED, _attention)
AttentionMaskInterface.register(_MASKED, lambda **kwargs: listener.get().make_mask(**kwargs))


def new_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def keyed_layers(theirs: Any) -> list[int]:
    """The places in their cache of the layers that hold keys and values."""
    return [index for index, layer in enumerate(theirs.layers) if isinstance(layer, CacheLayerMixin)]


def has_compressor(module: Any) -> bool:
    return type(module).__name__ == "DeepseekV4Attention" and module.compressor is not None


def with_our_attention(model: Any, masked: bool = False) -> Any:
    """A shadow of the model, for `run`."""
    shadow = shadow_of(model)
    config = shadow.config.get_text_config()
    config._attn_implementation_internal = _MASKED if masked else _UNMASKED
    if getattr(config, "use_bidirectional_attention", None) == "vision":  # a shadow is given no image
        config.use_bidirectional_attention = None
    leave_query_scales(shadow)
    for module in filter(has_compressor, list(shadow.modules())):
        module.compressor_aside, module.compressor = module.compressor, None
    redirect_recurrence(shadow, listener.get)
    return shadow


def run(shadow: Callable[..., Any], by: Any, **inputs: Any) -> Any:
    """Each layer calls `by.attend(module, q, k, v, mask, **kwargs)`, with heads before tokens, and gets
    [B, tokens, H, D]. A masked shadow also calls `by.make_mask`, and recurrent layers `by.convolve` and `by.recur`."""
    context = copy_context()
    context.run(listener.set, by)
    return context.run(shadow, **inputs)
