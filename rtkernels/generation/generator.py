"""Generator: tree speculative decoding behind transformers' `generate`."""

import contextlib
import functools
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from rtkernels import RtkernelsWarning
from rtkernels.dispatch.operation import MAX_BATCH, integer
from rtkernels.generation.batch import Batch
from rtkernels.generation.budgets import CPU_BUDGET, AutoBudget, FixedBudget
from rtkernels.generation.cache import pages_for
from rtkernels.generation.drafters.dflash import DFlashDrafter
from rtkernels.generation.drafters.protocol import Drafter
from rtkernels.generation.drafters.recycle import RecyclingDrafter
from rtkernels.generation.loop import Stats, Transcript, decode
from rtkernels.generation.models.target import choose_target
from rtkernels.generation.settings import Settings, check_model_inputs, read_settings, refuse
from rtkernels.generation.stepper import GraphStepper, Stepper
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH

_ROOM_STEP = 1024
"""A cache grows by this many tokens a request."""


@dataclass
class GeneratorOutput(GenerateDecoderOnlyOutput):  # type: ignore[misc]
    """What `return_dict_in_generate=True` gives.

    `sequences` is int64 [B, prompt + new]. With `output_log_probs=True`, `log_probs` is float32 [B, new]: each token's
    log-probability after penalties, but before temperature and filters, and 0 for padding.
    """

    log_probs: Tensor | None = None


class Generator:
    """Makes a loaded transformers model generate the same text in fewer passes.

    `drafter` is "recycle", which needs no weights, the name or folder of a DFlash checkpoint, or a Drafter. `budget` is
    the draft tokens verified in a step, 0 for plain decoding, or "auto". A call takes up to `max_batch` requests. With
    `max_length`, the cache holds that many tokens for each, and no text gets longer; without, it grows as calls need.
    `cache_dtype` may be torch.float8_e4m3fn.

    `path` is "fused", or "mla" or "general" with a `path_reason`. `stats` describes the last call. Calls from several
    threads take turns.
    """

    def __init__(
        self,
        model: Any,
        *,
        drafter: str | os.PathLike[str] | Drafter = "recycle",
        budget: int | str = "auto",
        max_batch: int = 1,
        max_length: int | None = None,
        cache_dtype: Any = None,
    ) -> None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(f"model is a {type(model).__name__}; it should be a loaded transformers model")
        if not isinstance(drafter, str | os.PathLike | Drafter):
            raise TypeError(
                f"drafter is a {type(drafter).__name__}; it should have max_depth, read_prompt, draft and learn"
            )
        if isinstance(budget, str) and budget != "auto":
            raise ValueError(f"budget is {budget!r}; it should be 'auto', or an integer from 0 to {MAX_BUDGET}")
        if cache_dtype not in (None, model.dtype, torch.float8_e4m3fn):
            raise ValueError(f"cache_dtype is {cache_dtype}; it should be None or torch.float8_e4m3fn")
        self.model, self.stats, self._device = model, Stats(), model.device
        self._budget = None if budget == "auto" else integer("budget", budget, 0, MAX_BUDGET)
        self._max_batch, self._cache_dtype = integer("max_batch", max_batch, 1, MAX_BATCH), cache_dtype
        self._stepper: Stepper | None = None
        self._lock = threading.Lock()
        with self._modes():
            self._adopt_model()
            self.drafter = self._make_drafter(drafter)
        anatomy = self._target.anatomy
        integer("drafter.max_depth", self.drafter.max_depth, 1, MAX_DEPTH)
        for layer in getattr(self.drafter, "target_layers", ()):
            integer("a layer of drafter.target_layers", layer, 0, len(anatomy.layers) - 1)
        if self._budget and isinstance(self.drafter, RecyclingDrafter):
            integer("budget", self._budget, 0, self.drafter.max_budget)
        self._max_length = None if max_length is None else integer("max_length", max_length, 2, anatomy.max_length)
        self._stream = torch.cuda.Stream(anatomy.device) if anatomy.device.type == "cuda" else None
        self._auto_budgets = functools.lru_cache(maxsize=256)(lambda batch, kind: AutoBudget(batch))

    def __repr__(self) -> str:
        why = f" ({self.path_reason})" if self.path_reason else ""
        return f"<Generator of {type(self.model).__name__} on the {self.path} path{why}>"

    def generate(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **settings: Any) -> Any:
        """As `model.generate`: from `input_ids` and `attention_mask` [B, prompt], the int64 tokens [B, prompt + new].

        It also takes `presence_penalty`, `frequency_penalty` and `output_log_probs`.
        """
        if attention_mask is not None:
            settings["attention_mask"] = attention_mask
        # transformers drops the tokenizer before it calls a custom_generate, so the stop strings are read here.
        tokenizer, config = settings.pop("tokenizer", None), settings.get("generation_config")
        strings = settings.get(
            "stop_strings", (config and config.stop_strings) or self.model.generation_config.stop_strings
        )
        if strings and tokenizer is not None:
            criteria = [*(settings.get("stopping_criteria") or ()), transformers.StopStringCriteria(tokenizer, strings)]
            settings |= {"stop_strings": None, "stopping_criteria": transformers.StoppingCriteriaList(criteria)}
        return self.model.generate(settings.pop("inputs", input_ids), custom_generate=self, **settings)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        output_log_probs: bool = False,
        **model_inputs: Any,
    ) -> Any:
        """What `model.generate(..., custom_generate=generator)` calls."""
        # transformers gives a streamer the prompt, and then keeps it from us: its reader would wait for ever.
        withheld = sys._getframe(1).f_locals
        streamer = withheld.get("streamer")
        try:
            if model is not self.model:
                raise ValueError("this Generator was made for another model")
            for name in ("assistant_model", "synced_gpus"):
                if withheld.get(name):
                    raise refuse(name)
            given = model_inputs.pop("attention_mask", None)
            mask = torch.ones(input_ids.shape, dtype=torch.bool, device="cpu") if given is None else given.cpu().bool()
            if mask.shape != input_ids.shape:
                raise ValueError(f"attention_mask has shape {list(mask.shape)}; it should be {list(input_ids.shape)}")
            check_model_inputs(model_inputs, mask)
            settings = read_settings(
                generation_config, logits_processor, stopping_criteria, (~mask).sum(1), mask.shape[1]
            )
            settings.add_extras(presence_penalty, frequency_penalty, output_log_probs, generation_config)
            with self._lock, self._modes():
                transcript = self._decode(input_ids, mask, settings, generation_config, streamer)
        finally:
            if streamer is not None:
                streamer.end()

        new = int(transcript.counts.max())
        sequences = torch.tensor(transcript.sequences[:, : transcript.width + new], device=input_ids.device)
        if not generation_config.return_dict_in_generate:
            return sequences
        log_probs = torch.tensor(transcript.log_probs[:, :new], device=input_ids.device) if output_log_probs else None
        return GeneratorOutput(sequences=sequences, log_probs=log_probs)

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        """Whatever the caller's are: our tensors outlive a call, and our kernels take one type."""
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            yield

    def _decode(self, input_ids: Tensor, mask: Tensor, settings: Settings, config: Any, streamer: Any) -> Transcript:
        if self._weights != _addresses(self.model):
            self._adopt_model()
        prompts = [row[kept] for row, kept in zip(input_ids.cpu(), mask, strict=True)]
        limits = self._limits(prompts, settings.max_new_tokens)
        budgets = self._budgets(len(prompts), settings)

        beyond = max(*budgets.budgets, self.drafter.max_depth)  # what a step may store after a text's last token
        room = max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)) + beyond
        stepper = self._stepper_for(len(prompts), room, beyond)
        pad_token = config.pad_token_id if config.pad_token_id is not None else (*settings.stop_tokens, 0)[0]
        transcript = Transcript(input_ids, limits, pad_token, settings, streamer)
        with stepper.call():
            with stepper.on_device():
                stepper.batch.start(prompts, limits, room, settings, drafts=any(budgets.budgets))
                stepper.prepare(budgets.budgets)
                stepper.batch.prefill(
                    [len(one) - 1 for one in prompts], budgets.prompt_tokens(max(limits), len(prompts))
                )
            self.stats = decode(stepper, budgets, transcript, int(mask.sum()))

        if ((transcript.counts == transcript.limits) & (transcript.limits < settings.max_new_tokens)).any():
            warnings.warn(
                f"a text reached the limit of {self.max_length} tokens, and was ended there",
                RtkernelsWarning,
                stacklevel=5,
            )
        return transcript

    @property
    def max_length(self) -> int:
        """The most tokens that a text can have."""
        return self._max_length or self._target.anatomy.max_length

    def _limits(self, prompts: Sequence[Tensor], max_new_tokens: int) -> list[int]:
        """Check the prompts, and say how many tokens each may gain."""
        vocab_size = self.model.get_input_embeddings().num_embeddings
        if not 1 <= len(prompts) <= self._max_batch:
            raise ValueError(f"there are {len(prompts)} requests, and this Generator has max_batch={self._max_batch}")
        for row, prompt in enumerate(prompts):
            if not 1 <= len(prompt) < self.max_length:
                raise ValueError(f"prompt {row} has {len(prompt)} tokens; it should have 1 to {self.max_length - 1}")
            if prompt.is_floating_point() or prompt.min() < 0 or prompt.max() >= vocab_size:
                raise ValueError(f"prompt {row} should hold integers from 0 to {vocab_size - 1}, the model's tokens")
        return [min(max_new_tokens, self.max_length - len(prompt)) for prompt in prompts]

    def _budgets(self, batch: int, settings: Settings) -> FixedBudget:
        if self._budget is None and self._stream is not None:
            return self._auto_budgets(batch, settings.kind)
        return FixedBudget(CPU_BUDGET if self._budget is None else self._budget)

    def _stepper_for(self, requests: int, room: int, beyond: int) -> Stepper:
        """The present one if its cache is large enough. A new one has to capture its graphs again."""
        width, pages = (self._stepper.batch.max_length, self._stepper.batch.cache.pages) if self._stepper else (0, 0)
        if self._stepper and room <= width and requests * pages_for(room) <= pages:
            return self._stepper
        if self._max_length:
            requests, room = self._max_batch, self._max_length + beyond
        room = math.ceil(room / _ROOM_STEP) * _ROOM_STEP
        width, pages = max(width, room), max(pages, requests * pages_for(room))
        self._stepper = None  # its memory goes first
        batch = Batch(self._target, self.drafter, self._max_batch, width, pages, self._cache_dtype)
        self._stepper = Stepper(batch) if self._stream is None else GraphStepper(batch, self._stream)
        return self._stepper

    def _make_drafter(self, drafter: Any) -> Drafter:
        if isinstance(drafter, Drafter):
            return drafter
        if drafter == "recycle":
            return RecyclingDrafter(self._target.anatomy.vocab_size, device=self._device)
        return DFlashDrafter(drafter, self.model)

    def _adopt_model(self) -> None:
        """Also when its weights have been replaced, since graphs hold their addresses."""
        self._stepper, self._weights = None, []
        if self.model.device != self._device:
            raise ValueError(f"the model has moved from {self._device} to {self.model.device}; make a new Generator")
        self._target, self.path_reason = choose_target(self.model)
        self.path = self._target.path
        self._weights = _addresses(self.model)


def _addresses(model: Any) -> list[int]:
    return [tensor.data_ptr() for tensor in model.parameters()]
