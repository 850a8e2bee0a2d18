"""Choosing how to run a model, and checking the choice against the model's own forward pass."""

import contextlib
from typing import Any

import torch

import rtkernels.torch as rkt
from rtkernels.generation.models.anatomy import PROBE_TOKENS, Anatomy, examine, refusal, relative_errors
from rtkernels.generation.models.base import Target
from rtkernels.generation.models.compressors import CompressedTarget
from rtkernels.generation.models.fused import FusedTarget
from rtkernels.generation.models.general import GeneralTarget
from rtkernels.generation.models.interface import CACHE, has_compressor, keyed_layers, new_cache
from rtkernels.generation.models.latent import LatentTarget
from rtkernels.generation.models.recipes import NoRecipeError
from rtkernels.generation.models.rope import own_frequencies
from rtkernels.generation.models.shadow import shadow_of
from rtkernels.generation.state.keys_and_values import KeysAndValues
from rtkernels.generation.state.memory import PAGE_SIZE
from rtkernels.generation.state.passes import RECURRENT, PromptPass, Tables, TreePass

_DISAGREES = "a small tree gets other logits than its paths get from the model's own forward pass"
_PROMPT = 4
_PARENTS = [-1, 0, 0, 2]
_PATHS = [[0, 1], [0, 2, 3]]
"""The probe's tokens as a prompt and a tree, and that tree's paths."""


def choose_target(model: Any) -> tuple[Target, str | None]:
    """The fused path if the model may take it, and else another with the reason."""
    anatomy = examine(model)
    try:
        if _agrees(fused := FusedTarget(model, anatomy)):
            return fused, None
        reason = "the fused layers give other results than its own"
    except NoRecipeError as error:
        reason = str(error)
    except (TypeError, ValueError) as error:  # a module that is called as it is may return anything
        reason = f"the fused layers can't take what its modules give ({error})"
    if any(map(has_compressor, model.modules())):
        return _compressed(model, anatomy), reason
    if anatomy.is_sparse:
        raise refusal(model, f"its attention is sparse, and {reason}")
    with contextlib.suppress(NoRecipeError):
        if _agrees(latent := LatentTarget(model, anatomy)):
            return latent, reason
    if not _agrees(general := GeneralTarget(model, anatomy)):
        raise refusal(model, _DISAGREES)
    return general, reason


def _compressed(model: Any, anatomy: Anatomy) -> Target:
    try:
        target = CompressedTarget(model, anatomy)
    except NoRecipeError as error:
        raise refusal(model, f"its attention is compressed, and {error}") from None
    if not _agrees(target):
        raise refusal(model, _DISAGREES)
    return target


def caches_alike(target: Target) -> bool:
    """Whether the model keeps in transformers' cache what our states `read` and `write`."""
    if target.anatomy.is_sparse:  # theirs has the indexers' keys too
        return False
    prompt, theirs = target.anatomy.probe_tokens[:, :_PROMPT], new_cache(target.model)
    _own_forward(target)(prompt, attention_mask=torch.ones_like(prompt), use_cache=True, **{CACHE: theirs})
    slots = torch.arange(_PROMPT, device=prompt.device)[None]
    states, count = _prefilled(target)[0], len(target.layers)
    ours = [one for state in states[:count] for one in state.read(slots)]
    kept = [getattr(theirs.layers[index], name) for index in keyed_layers(theirs) for name in ("keys", "values")]
    for state in states[count:]:
        found = state.layer.found_in(theirs)
        if found is None or found.shape != state.array.shape or not relative_errors(state.array, found).median() < 0.2:
            return False
    if [one.shape for one in ours] != [getattr(one, "shape", None) for one in kept]:
        return False
    errors = [relative_errors(a.transpose(1, 2), b.transpose(1, 2)) for a, b in zip(ours, kept, strict=True)]
    first = 0.1 if target.anatomy.recurrent else 0.03  # whose rounding comes before the first keys
    return bool(errors[0].max() < first and errors[1].max() < first and torch.cat(errors).median() < 0.2)


def _agrees(target: Target) -> bool:
    """The keys are compared too, as a wrong RoPE barely moves a short text's logits."""
    anatomy, model = target.anatomy, _own_forward(target)
    (prompt, nodes), (states, tables) = anatomy.probe_tokens.split(_PROMPT, 1), _prefilled(target)
    tree = rkt.tree_from_parents(nodes, nodes.new_tensor([_PARENTS]))
    logits = target.verify(nodes, TreePass(states, tables, nodes.new_tensor([_PROMPT]), tree))

    their_keys, key_error = anatomy.probe_keys[:, :_PROMPT], 0.0
    if isinstance(states[0], KeysAndValues) and not anatomy.recurrent:  # after which the probe's keys aren't a text's
        key_error = float(relative_errors(states[0].keys[:, :_PROMPT, :, : their_keys.shape[-1]], their_keys).max())
    texts = [torch.cat([prompt, nodes[:, path]], 1) for path in _PATHS]
    theirs = [model(text, attention_mask=torch.ones_like(text), use_cache=False).logits[:, _PROMPT:] for text in texts]
    errors = relative_errors(torch.cat([logits[:, path] for path in _PATHS], 1), torch.cat(theirs, 1))
    if anatomy.dtype == torch.float32:
        return bool(key_error < 1e-4 and errors.max() < 2e-3)
    return bool(key_error < 0.03 and errors.median() < 0.2)  # rounding may send a token to another expert


def _prefilled(target: Target) -> tuple[list[Any], Tables]:
    """States of one page, which hold the probe's prompt."""
    prompt, states = target.anatomy.probe_tokens[:, :_PROMPT], list[Any]()
    for layer in target.layers:
        rows = layer.rows(target.anatomy.dtype)
        states.append(layer.state(None, *(prompt.new_zeros(1, PAGE_SIZE, *row.shape, dtype=row.dtype) for row in rows)))
    for recurrent in target.anatomy.recurrent:
        row = recurrent.row(target.anatomy.dtype)
        states.append(recurrent.state(prompt.new_zeros(1, *row.shape, dtype=row.dtype)))
    zero = prompt.new_zeros(1)
    tables: Tables = {None: zero[None], RECURRENT: zero[None]}
    target.start(PROBE_TOKENS, PROBE_TOKENS, long=False)
    target.prefill(prompt, PromptPass(states, tables, zero, _PROMPT, start=0), zero)
    return states, tables


def _own_forward(target: Target) -> Any:
    own_frequencies(shadow := shadow_of(target.model))
    return shadow
