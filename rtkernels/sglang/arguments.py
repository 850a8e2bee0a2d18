"""SGLang settles its arguments by lists of its own backends' names: which take sinks, say, or trees on large pages.

Ours can do whatever its Triton backend can, so it goes by that name until they are settled.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution

from rtkernels.sglang.plugin import ALGORITHM, BACKEND, require_support

_FIELDS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")


def before_the_first_step(server_args: Any, step: Callable[[Any], None]) -> None:
    if fields := _fields_that_name_us(server_args):
        require_support()
        declare_resolution(server_args, BACKEND, **dict.fromkeys(fields, "triton"))
        if server_args.speculative_draft_attention_backend in (None, BACKEND):
            declare_resolution(server_args, BACKEND, speculative_draft_attention_backend="triton")
    step(server_args)


def after_the_last_step(server_args: Any, step: Callable[[Any], None]) -> None:
    step(server_args)
    for field in _fields_that_name_us(server_args):
        _refuse_what_would_go_wrong(server_args)
        if (name := getattr(resolved_view(server_args), field)) != "triton":
            raise ValueError(f"the {BACKEND} backend can't serve this model: SGLang sets {field} to {name!r} for it")
        declare_resolution(server_args, BACKEND, **{field: BACKEND})
    if _chose_ddtree(server_args):
        prefill, decode = attention_backends_of(settled := resolved_view(server_args))
        if (name := decode if settled.speculative_attention_mode == "decode" else prefill) != BACKEND:
            raise ValueError(f"{ALGORITHM}'s trees are verified by the {BACKEND} backend, but {name!r} would verify")


def _refuse_what_would_go_wrong(server_args: Any) -> None:
    """Falling back to Triton's kernels is no help with these."""
    settled, model = resolved_view(server_args), model_config_of(server_args)
    trees = _chose_ddtree(server_args) or (settled.speculative_eagle_topk or 1) > 1
    for what, given in {
        "chunked attention, past one chunk": (model.attention_chunk_size or model.context_len) < model.context_len,
        "trees under two-batch overlap": trees and settled.enable_two_batch_overlap,
        "trees under decode context parallelism": trees and settled.dcp_size > 1,
    }.items():
        if given:
            raise ValueError(f"the {BACKEND} backend can't serve {what}")


# These run for everyone, on any version of SGLang, so they take no field for granted.


def _chose_ddtree(server_args: Any) -> bool:
    return str(getattr(server_args, "speculative_algorithm", None)).upper() == ALGORITHM


def _fields_that_name_us(server_args: Any) -> list[str]:
    """As the user gave them. DDTREE makes us the default."""
    given = {field: getattr(server_args, field, None) for field in _FIELDS}
    if _chose_ddtree(server_args):
        given["attention_backend"] = given["attention_backend"] or BACKEND
    return [field for field, name in given.items() if name == BACKEND]
