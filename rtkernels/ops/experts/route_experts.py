"""route_experts: each token's experts, and their weights."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import (
    Array,
    ArraySpec,
    Call,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    integer,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.experts.tokens import MAX_EXPERTS, MAX_TOP_K, as_rows, check_pairs
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.kv.store import C_TYPES, TOKEN_INDEX, check_flag, check_scale
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.ops.layers.linear import MAX_WIDTH
from rtkernels.reference import experts as reference
from rtkernels.runtime.device import Device

MAX_GROUPS = 32

_FILE, _SIDE = "experts/route.cuh", 8
_LOGITS = {
    (dtype, own): Variant(_FILE, f"router_logits<{name}, {C_TYPES[own]}, 256, 2048>", 256, 2048, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
    for own in (dtype, "float32")
}
_CHOOSE = {
    most: Variant(_FILE, f"choose_experts<{most // 32}, {8 * most}>", 32, 8 * most) for most in (128, 384, MAX_EXPERTS)
}
_ROUTER = Struct(
    _FILE,
    "Router<rtkernels::bf16, float>",
    **dict.fromkeys(("x", "weight", "logits"), ARRAY),
    **dict.fromkeys(("tokens", "experts", "pieces"), "int32"),
)
_CHOICE = Struct(
    _FILE,
    "Choice",
    logits=ARRAY,
    bias=ARRAY,
    slots=INDICES,
    chosen=ARRAY,
    weights=ARRAY,
    **dict.fromkeys(("experts", "top_k", "softmax", "normalize", "groups", "top_groups", "group_by"), "int32"),
    scale="float32",
)
_FLOAT32 = ArraySpec(("float32",), batched=False)


class Options(NamedTuple):
    top_k: int
    softmax: bool
    normalize: bool
    groups: int
    top_groups: int
    group_by: int
    scale: float


class RouteExperts(Operation):
    name = "route_experts"
    inputs = {"x": VALUES, "weight": VALUES, "bias": optional(_FLOAT32), "slots": optional(TOKEN_INDEX)}
    outputs = {"chosen": ArraySpec(("int32",), batched=False), "weights": _FLOAT32}
    options = Options
    variants = (*_LOGITS.values(), *_CHOOSE.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        width, tokens, shape = check_width(call.x, "hidden", PIECE, MAX_WIDTH), call.x.shape[:-1], call.weight.shape
        if len(shape) != 2 or shape[1] != width or not 1 <= shape[0] <= MAX_EXPERTS:
            raise ValueError(f"weight has shape {list(shape)}; it should be [E, {width}], with E up to {MAX_EXPERTS}")
        if call.weight.layout.dtype_name != "float32":
            call.weight.expect_dtype_of(call.x)
        if shape[0] % options.groups or (options.top_groups < options.groups > shape[0] // options.group_by):
            raise ValueError(
                f"groups is {options.groups}; the {shape[0]} experts should divide into that many, of group_by or more"
            )
        if options.top_k > (allowed := shape[0] // options.groups * options.top_groups):
            raise ValueError(f"top_k is {options.top_k}, but a token has only {allowed} experts to choose from")
        if call.bias is not None:
            call.bias.expect(shape[:1], "one for each expert")
        if call.slots is not None:
            call.slots.expect(tokens, "one for each token of x")
        check_pairs(math.prod(tokens), options.top_k)
        return [(*tokens, options.top_k)] * 2

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        variant, (experts, width) = _LOGITS[gpu_dtype(call.x), call.weight.layout.dtype_name], call.weight.shape
        if not (tokens := call.x.layout.size // width):
            return []
        rows = as_rows((call.x, call.slots, *call.outputs.values()), call.x.shape[:-1])
        logits = call.scratch((tokens, experts), "float32")
        router = _ROUTER(
            x=rows["x"], weight=call.weight, logits=logits, tokens=tokens, experts=experts, pieces=width // PIECE
        )
        outputs = {name: rows[f"out.{name}"] for name in self.outputs}
        choice = _CHOICE(
            logits=logits, bias=call.bias, slots=rows.get("slots"), experts=experts, **outputs, **options._asdict()
        )
        choose = next(one for most, one in _CHOOSE.items() if experts <= most)
        return [Step(variant, (-(-tokens // _SIDE), -(-experts // _SIDE)), [router]), Step(choose, tokens, [choice])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, weight, bias, slots = arrays
        return reference.route_experts(x, weight, bias, slots, *options)


OPERATION = RouteExperts()


def route_experts(
    x: Any,
    weight: Any,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    group_by: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    slots: Any = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Any, Any]:
    """Each token's experts, int32 [..., top_k] and the best first, and their float32 weights.

    `x` [..., hidden] is bfloat16 or float16, or on the CPU float32. `weight` [E, hidden] is of that type or float32.
    The logits stay in float32, and the scores are their "softmax" or "sigmoid". E is up to 1,024, and `top_k` up to 32.

    Experts are ranked by score plus `bias`, float32 [E], and ties go to the lower. They may lie in up to 32 `groups`,
    each as good as the sum of its `group_by` best, 1 or 2; only the `top_groups` best are then chosen from. A weight is
    the score alone, divided by the sum of the chosen ones if `normalize`, times `scale`.

    A token whose `slots` [...] is negative, as `tree_slots` gives an unused node, gets experts of -1 and weights of 0.
    """
    if not isinstance(scoring, str) or scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring is {scoring!r}; it should be 'softmax' or 'sigmoid'")
    groups = integer("groups", groups, 1, MAX_GROUPS)
    options = Options(
        integer("top_k", top_k, 1, MAX_TOP_K),
        scoring == "softmax",
        check_flag("normalize", normalize),
        groups,
        integer("top_groups", top_groups, 1, groups),
        integer("group_by", group_by, 1, 2),
        check_scale("scale", scale),
    )
    chosen, weights = run(OPERATION, (x, weight, bias, slots), options, out, stream, device, workspace)
    return chosen, weights
