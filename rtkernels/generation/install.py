"""What `Generator.install` puts in the place of a model's `generate`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rtkernels import RtkernelsWarning
from rtkernels.generation.models.anatomy import UnsupportedModelError
from rtkernels.generation.settings import RefusedError

_POSITIONAL = (
    *("inputs", "generation_config", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("synced_gpus", "assistant_model", "streamer", "negative_prompt_ids", "negative_prompt_attention_mask"),
)
_ONLY_OURS = ("presence_penalty", "frequency_penalty", "output_log_probs")
"""A call with one of these can't be left to transformers."""


class InstalledGenerate:
    """It tries `ours`, and leaves a call that is refused to the method that the model had."""

    def __init__(self, model: Any, ours: Callable[..., Any]) -> None:
        self.model, self.ours, self.replaced = model, ours, vars(model).get("generate")
        self.theirs, self._warned = model.generate, set[str]()
        functools.update_wrapper(self, self.theirs, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = args[1] if args[1:] else kwargs.get("generation_config")
        if kwargs.get("custom_generate") is not None or getattr(config, "is_assistant", False):
            return self.theirs(*args, **kwargs)
        named = {name: value for name, value in kwargs.items() if name != "custom_generate"}
        named |= dict(zip(_POSITIONAL, args, strict=False))
        if held := named.get("streamer") is not None and _HeldStreamer(named["streamer"]):
            named["streamer"] = held
        try:
            return self.ours(self.theirs, named)
        except (RefusedError, UnsupportedModelError) as error:
            reason = str(error).partition(";")[0]
            if name := next(filter(kwargs.get, _ONLY_OURS), None):
                raise type(error)(f"{reason}, and transformers' own generate has no {name}") from None
            if held:
                held.refused = True
        finally:
            if held:
                held.close()
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"{reason}, so such calls go to transformers' own generate", RtkernelsWarning, stacklevel=2)
        return self.theirs(
            *args, **{name: value for name, value in kwargs.items() if name not in (*_ONLY_OURS, "progress")}
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickled one, has its own plain `generate`."""
        return functools.partial, (type(self.model).generate, self.model)

    def remove(self) -> None:
        if self.replaced is None:
            del self.model.generate
        else:
            self.model.generate = self.replaced


class _HeldStreamer:
    """Keeps the prompt back until tokens follow, so that a refused call leaves the streamer as it was."""

    def __init__(self, streamer: Any) -> None:
        self.streamer, self.refused, self._held, self._began = streamer, False, list[Tensor](), False

    def put(self, tokens: Tensor) -> None:
        self._held.append(tokens)
        if self._began:
            self._flush()
        self._began = True

    def end(self) -> None:
        """`close` does that."""

    def close(self) -> None:
        if self._began and not self.refused:
            self._flush()
            self.streamer.end()

    def _flush(self) -> None:
        while self._held:
            self.streamer.put(self._held.pop(0))
