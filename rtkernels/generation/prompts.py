"""What `generate` would give the model, as requests.

We prefill tokens ourselves, after whatever the caller's cache holds. Any other prompt, such as one with an image, the
model prefills, and its cache is then the requests' past.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rtkernels.generation.engine.request import UNKNOWN, Request, Settings
from rtkernels.generation.handover import TheirPast, check_cache
from rtkernels.generation.limits import LengthLimits
from rtkernels.generation.models.base import Target
from rtkernels.generation.models.interface import CACHE, new_cache
from rtkernels.generation.models.recipes import is_wrapper
from rtkernels.generation.settings import Mode, refuse

_USUAL = ("attention_mask", "position_ids", CACHE, "use_cache", "logits_to_keep", "cache_position")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_ROW_ADAPTERS = {"alora_offsets": "aLoRA", "adapter_names": "adapter_names"}
"""PEFT's hooks bring these, with a value for each row of the batch as transformers would have run it."""


class Prompts(NamedTuple):
    requests: list[Request]
    mask: NDArray[Any]
    """bool [B, columns]. Columns that `input_ids` lacks come first."""
    cache: Any
    """The caller's, or the one that the model prefilled, or None."""


def check_shape(input_ids: Tensor) -> None:
    if input_ids.ndim != 2 or not input_ids.numel():
        raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it should be [prompts, tokens], and not empty")


def check_adapters(model: Any) -> None:
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            for keyword in _PER_ROW_ADAPTERS.keys() & getattr(hook, "keywords", ()):
                raise refuse(f"PEFT's {_PER_ROW_ADAPTERS[keyword]}")


def callers_cache(inputs: dict[str, Any]) -> Any:
    return inputs[CACHE] if getattr(inputs.get(CACHE), "_is_user_defined", False) else None


def read_mask(input_ids: Tensor, inputs: dict[str, Any], config: Any) -> NDArray[Any]:
    """The attention mask. transformers drops one that is all ones."""
    embeds, cache = inputs.get("inputs_embeds"), callers_cache(inputs)
    if embeds is None:
        check_shape(input_ids)
    (rows, width), given = (input_ids if embeds is None else embeds).shape[:2], inputs.get("attention_mask")
    ones = np.ones((rows, getattr(config, "_mask_length", None) or width), bool)
    mask: NDArray[Any] = ones if given is None else given.cpu().bool().numpy()
    cached = int(cache.get_seq_length()) if cache is not None else 0
    if mask.shape not in ((rows, width), (rows, width + cached * (embeds is None))):  # embeddings are the whole text
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it should be {[rows, width]}")
    return mask


def read_prompts(
    input_ids: Tensor,
    mask: NDArray[Any],
    inputs: dict[str, Any],
    config: Any,
    settings: Settings,
    target: Target,
    limits: LengthLimits,
    shares_caches: Callable[[], bool],
    callers_mode: Mode,
) -> Prompts:
    """Whatever is refused is refused before the caller's cache is touched."""
    cache, extras = callers_cache(inputs), _extras(inputs, target.model)
    cached, soft = int(cache.get_seq_length()) if cache is not None else 0, _has_a_soft_prompt(target.model)
    if cached >= mask.shape[1] and not soft:
        raise ValueError(f"the cache holds {cached} tokens, so the prompt should have more than its {mask.shape[1]}")
    texts = _texts(input_ids, mask, target, settings, limits)
    shifts = _shifts(_positions(inputs, target.model, mask.shape[1]), mask, cached)
    # transformers has a recurrent layer take a step of zeros for a masked token, and we would leave it out.
    has_gaps = bool(target.anatomy.recurrent) and (np.maximum.accumulate(mask, 1) > mask)[:, cached:].any()
    unusual = extras or soft or has_gaps or shifts is None or not mask[:, -1].all()
    if (unusual or cache is not None) and not shares_caches():
        name = next(iter(extras), "position_ids" if shifts is None else "attention_mask with a gap")
        what = "a cache" if cache is not None else f"the model input {name}"
        raise refuse(f"{what}, for a model that caches something other than its keys and values,")
    if cache is not None:
        check_cache(cache, target, len(mask), mask.shape[1] + settings.max_new_tokens - 1)
        limits.check_cached(cached, max(map(len, texts)))

    logits, token_types = [None] * len(mask), [None] * len(mask)
    if unusual:
        if "token_type_ids" in extras.keys() & _decoders_inputs(target.model):
            token_types = extras["token_type_ids"][:, -1].tolist()
        cache = new_cache(target.model) if cache is None else cache
        with callers_mode():
            cache, mask, shifts, logits = _prefill_by_the_model(
                target, input_ids, config, inputs | {CACHE: cache}, mask
            )
        cached, texts = mask.shape[1], _texts(input_ids, mask, target, settings, limits)

    assert shifts is not None
    samples, requests = "temperature" in settings.numbers, []
    seeds = torch.randint(2**63 - 1, (len(mask),), device="cpu").tolist() if samples else [0] * len(mask)
    for row, text in enumerate(texts):
        columns = np.flatnonzero(mask[row, :cached])
        past = TheirPast(cache, row, columns, target, logits[row]) if len(columns) else None
        new_tokens = limits.new_tokens(row, len(text), settings.max_new_tokens)
        extra = (shifts[row], token_types[row], mask.shape[1] - len(text))
        requests.append(Request(text.tolist(), new_tokens, settings, seeds[row], past, *extra))
    return Prompts(requests, mask, cache)


def _extras(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """The inputs that only the model knows what to do with. They must be for the prompt alone."""
    given = {name: one for name, one in inputs.items() if name not in _USUAL and one is not None}
    extras = {name: one for name, one in given.items() if not (isinstance(one, dict) and not any(one.values()))}
    if is_wrapper(model) and extras.keys() <= {*_TOKEN_TYPES} and not any(one.any() for one in extras.values()):
        return {}  # every token is text
    for name in extras.keys() & _decoders_inputs(model) - {"inputs_embeds", "token_type_ids"} if extras else ():
        raise refuse(f"the model input {name}")
    return extras


def _decoders_inputs(model: Any) -> set[str]:
    return {*inspect.signature(type(model.get_decoder()).forward).parameters}


def _has_a_soft_prompt(model: Any) -> bool:
    """PEFT adds one as it prepares each pass's inputs."""
    tuned = getattr(vars(model).get("prepare_inputs_for_generation"), "__self__", None)
    return bool(getattr(getattr(tuned, "active_peft_config", None), "is_prompt_learning", False))


def _texts(
    input_ids: Tensor, mask: NDArray[Any], target: Target, settings: Settings, limits: LengthLimits
) -> list[NDArray[Any]]:
    """Each row's tokens, less the masked ones."""
    if input_ids.is_floating_point():
        raise ValueError(f"input_ids is {input_ids.dtype}; it should hold integers, the model's tokens")
    given = input_ids.cpu().numpy()[:, max(input_ids.shape[1] - mask.shape[1], 0) :]
    lacking, vocab_size = mask.shape[1] - given.shape[1], len(target.model.get_input_embeddings().weight)
    window = min((layer.window for layer in target.anatomy.layers if layer.window), default=None)
    texts = []
    for row, (tokens, kept) in enumerate(zip(given, mask, strict=True)):
        known, length = tokens[kept[lacking:]], int(kept.sum())
        new_tokens = limits.new_tokens(row, length, settings.max_new_tokens)
        if len(known) and (known.min() < 0 or known.max() >= vocab_size):
            raise ValueError(f"prompt {row} should hold integers from 0 to {vocab_size - 1}, the model's tokens")
        # transformers counts masked columns towards a window, and we leave them out.
        columns = len(kept) - int(np.argmax(kept))
        if window and columns > length and columns + new_tokens - 1 > window:
            raise refuse(f"a masked token after prompt {row}'s first, in a model with a sliding window,")
        texts.append(np.concatenate([np.full(length - len(known), UNKNOWN), known]))
    return texts


def _positions(inputs: dict[str, Any], model: Any, width: int) -> Tensor | None:
    """A model that doesn't name them gets none from `generate`. transformers' own then count the padding too."""
    forward = type(model).forward
    counts = (
        forward.__module__.startswith("transformers.") and "position_ids" not in inspect.signature(forward).parameters
    )
    return inputs.get("position_ids", torch.arange(width, device="cpu")[None] if counts else None)


def _shifts(position_ids: Tensor | None, mask: NDArray[Any], cached: int) -> list[int] | None:
    """How far the positions of each row's new tokens are from their places in its text, if all are equally far."""
    if position_ids is None:
        return [0] * len(mask)
    given = position_ids[..., cached - mask.shape[1] :].cpu().numpy()
    axes = given[-3:] if given.ndim == 3 else given[None]  # a fourth, before RoPE's three, only counts the tokens
    if axes.shape[-1] != mask.shape[1] - cached:
        return None
    gaps = axes - (mask.cumsum(1) - 1)[:, cached:]
    found = [gaps[:, row, kept] for row, kept in enumerate(mask[:, cached:])]
    return [int(one.min()) for one in found] if all(one.size and one.min() == one.max() for one in found) else None


def _prefill_by_the_model(
    target: Target, input_ids: Tensor, config: Any, inputs: dict[str, Any], mask: NDArray[Any]
) -> tuple[Any, NDArray[Any], list[int], Any]:
    """The cache, its mask, the shifts and the logits. They are read from the inputs that `generate` would use next."""
    model, inputs = target.model, inputs | {"use_cache": True}
    output = model._prefill(input_ids, config, inputs)
    inputs = model._update_model_kwargs_for_generation(output, inputs)
    longer = torch.nn.functional.pad(input_ids, (0, 1))
    following = model.prepare_inputs_for_generation(longer, next_sequence_length=1, **inputs)

    width, next_mask = int(inputs[CACHE].get_seq_length()), following.get("attention_mask")
    if isinstance(next_mask, Tensor) and next_mask.shape == (len(mask), width + 1):
        mask = next_mask[:, :-1].cpu().bool().numpy()
    mask = np.pad(mask, ((0, 0), (width - mask.shape[1], 0)), constant_values=True)
    positions = following.get("position_ids")
    positions = torch.full((1, 1), width, device="cpu") if positions is None else positions
    if (shifts := _shifts(positions, np.pad(mask, ((0, 0), (0, 1)), constant_values=True), width)) is None:
        raise ValueError(
            "the prompt ends inside an image or a video, where a token has several positions; add some text"
        )
    return inputs[CACHE], mask, shifts, output.logits[:, -1:].to(target.anatomy.device, copy=True).split(1)
