"""Choosing how to run a model, and checking the choice against the model's own forward pass."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.cache import PagedCache, Pass, PromptPass, TreePass
from rtkernels.generation.models import look_alike
from rtkernels.generation.models.anatomy import PROBE_TOKENS, Anatomy, examine, refusal, relative_errors
from rtkernels.generation.models.fused import FusedTarget
from rtkernels.generation.models.general import GeneralTarget
from rtkernels.generation.models.latent import LatentTarget, latent_modules

_PROMPT = 4
_PARENTS = [-1, 0, 0, 2]
_PATHS = [[0, 1], [0, 2, 3]]
"""The probe's tokens as a prompt and a tree, and that tree's paths."""


class Target(Protocol):
    """The model that verifies. `tokens` are [B, n]."""

    path: str
    anatomy: Anatomy
    head: Callable[[Tensor], Tensor]

    def reserve(self, positions: int) -> None:
        """Make ready for this many positions. Graphs captured before are no longer valid."""

    def hidden_states(self, tokens: Tensor, attention: Pass) -> Tensor:
        """[B, n, hidden]: what the head takes."""

    def logits(self, tokens: Tensor, attention: Pass) -> Tensor:
        """[B, n, V]."""


def choose_target(model: Any) -> tuple[Target, str | None]:
    """The fused path if the model may take it, and else another with the reason."""
    anatomy = examine(model)
    reason = next(look_alike.differences(model, anatomy), None)
    if reason is None:
        for interleaved in (False, True):
            fused = FusedTarget(model, anatomy, interleaved)
            if _agrees(fused, model):
                return fused, None
        reason = "the fused layers give other results than its own"
    general = (LatentTarget if latent_modules(model, anatomy) else GeneralTarget)(model, anatomy)
    if not _agrees(general, model):
        raise refusal(model, "a small tree gets other logits than its paths get from the model's own forward pass")
    return general, reason


def _agrees(target: Target, model: Any) -> bool:
    """The keys are compared too, as a wrong RoPE barely moves a short text's logits."""
    anatomy = target.anatomy
    prompt, nodes = anatomy.probe_tokens.split(_PROMPT, 1)
    cache = PagedCache(anatomy, 1, PROBE_TOKENS, pages=1)
    cache.assign(1, PROBE_TOKENS)
    target.reserve(PROBE_TOKENS)
    target.hidden_states(prompt, PromptPass(cache, range(1), _PROMPT))
    tree = rkt.tree_from_parents(nodes, nodes.new_tensor([_PARENTS]))
    logits = target.logits(nodes, TreePass(cache, tree, nodes.new_tensor([_PROMPT])))

    their_keys, key_error = anatomy.probe_keys[:, :_PROMPT], torch.zeros(())
    if cache.values:  # MLA caches no keys
        key_error = relative_errors(cache.keys[0][:, :_PROMPT, :, : their_keys.shape[-1]], their_keys).max()
    texts = [torch.cat([prompt, nodes[:, path]], 1) for path in _PATHS]
    theirs = [model(text, attention_mask=torch.ones_like(text), use_cache=False).logits[:, _PROMPT:] for text in texts]
    errors = relative_errors(torch.cat([logits[:, path] for path in _PATHS], 1), torch.cat(theirs, 1))
    if anatomy.dtype == torch.float32:
        return bool(key_error < 1e-4 and errors.max() < 2e-3)
    return bool(key_error < 0.03 and errors.median() < 0.2)  # rounding may send a token to another expert
