"""Standing in for a model's attention function, through transformers' AttentionInterface."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface

_UNMASKED, _MASKED = "rtkernels", "rtkernels_masked"
"""transformers builds masks only for a name that has a mask function."""

_lock = threading.RLock()
_current = SimpleNamespace(attend=None, make_mask=None)


def _attention(*args: Any, **kwargs: Any) -> tuple[Any, None]:
    return _current.attend(*args, **kwargs), None


AttentionInterface.register(_UNMASKED, _attention)
AttentionInterface.register(_MASKED, _attention)
AttentionMaskInterface.register(_MASKED, lambda **kwargs: _current.make_mask(**kwargs))


@contextlib.contextmanager
def attending_with(
    model: Any, attend: Callable[..., Any], make_mask: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Inside, each layer calls `attend(module, q, k, v, mask, **kwargs)`, with heads before tokens, and gets
    [B, tokens, H, D]. Afterwards the model is as it was."""
    config = model.config.get_text_config()
    with (
        _lock,
        swapped(_current, "attend", attend),
        swapped(_current, "make_mask", make_mask),
        swapped(config, "_attn_implementation_internal", _MASKED if make_mask else _UNMASKED),
    ):
        yield


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, original)
