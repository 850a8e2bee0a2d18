"""Settling SGLang's arguments, so that we verify drafts, and all else runs where it would have without us.

SGLang settles them by lists of its own backends' names. So ours is hidden until the end, when it becomes the decode
backend, which then verifies. Where the user names it for one phase, it goes by Triton's name, whose class it extends.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution

from rtkernels.sglang.support import ALGORITHMS, BACKEND, DDTREE, require_support

_PHASES = ("prefill_attention_backend", "decode_attention_backend")
_SERVED = ("EAGLE", "EAGLE3", "STANDALONE", "DFLASH", *ALGORITHMS)
_PLAIN = ("triton", "flashinfer", "fa3", "fa4", "flashmla", "trtllm_mha", "trtllm_mla", "intel_amx", "torch_native")
"""A model that SGLang gives another backend has attention that Triton's, and so ours, lacks."""


def before_the_first_step(server_args: Any, step: Callable[[Any], None]) -> None:
    if _verifies_alone(server_args):
        require_support()
        # Once one phase has a backend, SGLang chooses none for some models, such as gpt-oss, and then refuses them.
        all_named = server_args.prefill_attention_backend and server_args.speculative_draft_attention_backend
        rest = "triton" if all_named else None
        declare_resolution(server_args, BACKEND, attention_backend=rest, speculative_attention_mode="decode")
        if server_args.speculative_draft_attention_backend == BACKEND:
            declare_resolution(server_args, BACKEND, speculative_draft_attention_backend=None)
    elif fields := _fields_that_name_us(server_args):
        require_support()
        declare_resolution(server_args, BACKEND, **dict.fromkeys(fields, "triton"))
        if server_args.speculative_draft_attention_backend in (None, BACKEND):
            declare_resolution(server_args, BACKEND, speculative_draft_attention_backend="triton")
    step(server_args)


def after_the_last_step(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    if not _verifies_alone(server_args):
        for field in _fields_that_name_us(server_args):
            _take(server_args, field, getattr(resolved_view(server_args), field))
    elif (algorithm := (settled := resolved_view(server_args)).speculative_algorithm) in _SERVED:
        theirs = attention_backends_of(settled)[1]
        drafts_blocks = algorithm == DDTREE and theirs.startswith(("trtllm", "flashmla"))  # which those can't serve
        drafters = settled.speculative_draft_attention_backend or ("triton" if drafts_blocks else theirs)
        declare_resolution(server_args, BACKEND, speculative_draft_attention_backend=drafters)
        _take(server_args, "decode_attention_backend", theirs)
    else:
        logging.getLogger(__name__).warning(
            "%s: it has no drafts to verify, as the algorithm is %s", BACKEND, algorithm
        )
    if (algorithm := _algorithm(server_args)) in ALGORITHMS:
        prefill, decode = attention_backends_of(settled := resolved_view(server_args))
        if (name := decode if settled.speculative_attention_mode == "decode" else prefill) != BACKEND:
            raise ValueError(f"{algorithm}'s trees are verified by the {BACKEND} backend, but {name!r} would verify")


def _take(server_args: Any, field: str, theirs: str) -> None:
    """Falling back to Triton's kernels is no help with what this refuses."""
    settled, model = resolved_view(server_args), model_config_of(server_args)
    trees = _algorithm(server_args) in ALGORITHMS or (settled.speculative_eagle_topk or 1) > 1
    for what, given in {
        f"this model, to which SGLang gives {theirs!r}": theirs not in _PLAIN,
        "chunked attention, past one chunk": (model.attention_chunk_size or model.context_len) < model.context_len,
        "trees under two-batch overlap": trees and settled.enable_two_batch_overlap,
        "trees under decode context parallelism": trees and settled.dcp_size > 1,
    }.items():
        if given:
            raise ValueError(f"the {BACKEND} backend can't serve {what}")
    declare_resolution(server_args, BACKEND, **{field: BACKEND})


# These run for everyone, on any version of SGLang, so they take no field for granted.


def _algorithm(server_args: Any) -> str:
    return str(getattr(server_args, "speculative_algorithm", None)).upper()


def _fields_that_name_us(server_args: Any) -> list[str]:
    """As the user gave them. Our algorithms make us the default."""
    given = {field: getattr(server_args, field, None) for field in ("attention_backend", *_PHASES)}
    if _algorithm(server_args) in ALGORITHMS:
        given["attention_backend"] = given["attention_backend"] or BACKEND
    return [field for field, name in given.items() if name == BACKEND]


def _verifies_alone(server_args: Any) -> bool:
    return _fields_that_name_us(server_args) == ["attention_backend"] and not getattr(server_args, _PHASES[1], None)
