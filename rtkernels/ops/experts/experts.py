"""experts: each token through the gated MLPs that it chose, and their weighted sum."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import (
    Array,
    ArraySpec,
    Call,
    Operand,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    optional,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.experts.tokens import MAX_EXPERTS, MAX_TOP_K, as_rows, check_pairs
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.ops.layers.linear import MAX_WIDTH
from rtkernels.ops.layers.linear_portable import FACTORS, TileShape
from rtkernels.ops.layers.linear_product import PLAIN, QUANTIZED, Product, count_tiles
from rtkernels.ops.layers.quantized import PACKED, SCALES, ZERO_POINTS, Weight, arrays_of, quantization
from rtkernels.reference import experts as reference
from rtkernels.reference.layers import ACTIVATIONS
from rtkernels.runtime.device import Device

_FILE = "experts/experts.cuh"
_SIZES = {
    16: ((64, 16, 128, 4, 16, 16), (128, 64, 64, 4, 32, 64)),
    8: ((64, 8, 128, 5, 32, 8), (128, 64, 128, 3, 32, 64)),
    4: ((32, 8, 256, 6, 16, 8), (64, 8, 256, 4, 32, 8), (128, 32, 256, 3, 32, 32)),
}
SHAPES = {one: [TileShape(*sizes, one) for sizes in _SIZES[one.bits]] for one in (PLAIN, *QUANTIZED)}
"""Perhaps for a lone token; for experts with few tokens each, where an SM holds several blocks; and for many."""
_FEW = 12
_LINEAR = {
    (dtype, shape): shape.variant(dtype, _FILE, "experts_linear")
    for dtype in HALF_TYPES
    for shapes in SHAPES.values()
    for shape in shapes
}
_GROUP = Variant(_FILE, f"group_pairs<{MAX_EXPERTS}, 5120>", MAX_EXPERTS, 5120)
_COMBINE = {
    dtype: Variant(_FILE, f"combine<{name}, 64>", 64, serves=Serves(dtype)) for dtype, name in HALF_TYPES.items()
}
_PAIRS = Struct(
    _FILE,
    "Pairs",
    **dict.fromkeys(("chosen", "places", "tokens", "runs"), ARRAY),
    **dict.fromkeys(("count", "top_k", "experts", "run_length", "most_runs"), "int32"),
)
_SUM = Struct(
    _FILE,
    "Combine<rtkernels::bf16>",
    pairs=_PAIRS,
    **dict.fromkeys(("results", "shared", "weights", "shared_weight", "out"), ARRAY),
    pieces="int32",
)
_WEIGHTS = ("gate_up", "down")
_FORMAT = {"": VALUES._replace(dtypes=(*VALUES.dtypes, *PACKED.dtypes)), "_scales": SCALES, "_zero_points": ZERO_POINTS}
_FLOAT32 = ArraySpec(("float32",), batched=False)


class Options(NamedTuple):
    activation: str


def _weights(call: Call) -> list[Weight]:
    return [Weight(*(getattr(call, name + suffix) for suffix in _FORMAT)) for name in _WEIGHTS]


class Experts(Operation):
    name = "experts"
    inputs = {
        "x": VALUES,
        "chosen": ArraySpec(("int32",), batched=False),
        "weights": _FLOAT32,
        **{name + suffix: spec for name in _WEIGHTS for suffix, spec in _FORMAT.items()},
        "shared": optional(VALUES),
        "shared_weight": optional(_FLOAT32),
    }
    outputs = {"mixed": VALUES}
    options = Options
    variants = (_GROUP, *_LINEAR.values(), *_COMBINE.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        hidden, tokens = check_width(call.x, "hidden", PIECE, MAX_WIDTH), call.x.shape[:-1]
        call.chosen.expect((*tokens, top_k := check_width(call.chosen, "top_k", 1, MAX_TOP_K)), "to match x")
        call.weights.expect(call.chosen.shape, "like chosen")
        check_pairs(math.prod(tokens), top_k)
        gate_up, down = _weights(call)
        shape = gate_up.values.shape
        if (
            len(shape) != 3
            or gate_up.depth != hidden
            or not 0 < shape[0] <= MAX_EXPERTS
            or shape[1] % 16
            or not 0 < shape[1] <= MAX_WIDTH
        ):
            raise ValueError(
                f"gate_up has shape {list(shape)}; it should hold [E, 2 * I, {hidden}] weights, with E up to "
                f"{MAX_EXPERTS} and I a multiple of {PIECE}"
            )
        down.values.expect_dtype_of(gate_up.values)
        down.values.expect((shape[0], hidden, shape[1] // (16 if down.bits == 4 else 2)), "to match gate_up")
        if down.depth != shape[1] // 2:
            raise ValueError(f"down has rows of {down.depth} weights; they should have {shape[1] // 2}")
        gate_up.check_format(call.x)
        down.check_format(call.x)
        if gate_up.format != down.format:
            raise ValueError("only one of gate_up and down has zero points; they should be alike")
        if call.shared is not None:
            call.shared.expect(call.x.shape, "like x")
            call.shared.expect_dtype_of(call.x)
        if call.shared_weight is not None:
            call.shared_weight.expect((*tokens, 1), "one for each token")
        return [call.x.shape]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.x.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        dtype, (gate_up, down), (*outer, hidden) = gpu_dtype(call.x), _weights(call), call.x.shape
        tokens, top_k, experts = math.prod(outer), call.chosen.shape[-1], gate_up.values.shape[0]
        if not (count := tokens * top_k):
            return []
        by_token = (call.x, call.chosen, call.weights, call.shared, call.shared_weight, call.outputs["mixed"])
        rows, shapes = as_rows(by_token, tuple(outer)), SHAPES[gate_up.format]
        for_lone, (for_few, for_many) = shapes[0], shapes[-2:]
        shape = for_lone if tokens == 1 else for_many if count > _FEW * experts else for_few
        most_runs = min(experts, count) + (count - min(experts, count)) // shape.tokens if tokens > 1 else count
        places = by_place = runs = None
        if tokens > 1:
            places, by_place = call.scratch((tokens, top_k), "int32"), call.scratch((count,), "int32")
            runs = call.scratch((most_runs, 4), "int32")
        gated, results = call.scratch((count, down.depth), dtype), call.scratch((count, hidden), dtype)

        sizes = {"count": count, "top_k": top_k, "experts": experts, "run_length": shape.tokens, "most_runs": most_runs}
        pairs = _PAIRS(chosen=rows["chosen"], places=places, tokens=by_place, runs=runs, **sizes)

        def multiply(x: Operand, weight: Weight, out: Operand, activation: str | None) -> Step:
            product = Product(dtype, x, [weight.as_moved(dtype)], (), out, activation, constant_weight=True)
            features = shape.rows // product.halves
            factors = FACTORS(x=x, weights=product.weights)
            arguments = (product.arguments(features), factors, quantization([weight]), pairs)
            return Step(_LINEAR[dtype, shape], (count_tiles(product.widths, features), most_runs), arguments)

        terms = {name: rows.get(name) for name in ("shared", "weights", "shared_weight")}
        total = _SUM(results=results, pairs=pairs, out=rows["out.mixed"], pieces=hidden // PIECE, **terms)
        return [
            *[Step(_GROUP, 1, [pairs])] * (tokens > 1),
            multiply(rows["x"], gate_up, gated, options.activation),
            multiply(gated, down, results, None),
            Step(_COMBINE[dtype], (tokens, -(-hidden // (PIECE * _COMBINE[dtype].threads))), [total]),
        ]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        chosen, count = arrays[1], len(arrays[3])
        refuse_where(
            "chosen", chosen, chosen >= count, f"it should be one of the {count} experts, or negative for none"
        )

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, chosen, weights = arrays[:3]
        return [
            reference.experts(x, chosen, weights, arrays[3:6], arrays[6:9], arrays[9], arrays[10], options.activation)
        ]


OPERATION = Experts()


def experts(
    x: Any,
    chosen: Any,
    weights: Any,
    gate_up: Any,
    down: Any,
    *,
    activation: str = "silu",
    shared: Any = None,
    shared_weight: Any = None,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """For each token of `x` [..., hidden], the sum of its `chosen` experts' results times their `weights`.

    Those two are [..., top_k], as `route_experts` gives them. A negative expert is left out, and one that no token
    chose isn't read. `gate_up` [E, 2 * I, hidden] and `down` [E, hidden, I] are of the type of `x`, or both `Quantized`
    in one format. An expert's result has the bits of two calls of `linear` or `quantized_linear` on the portable
    backend, the first with the `activation`. The sum is float32, and a token's bits depend on no other token.

    `shared`, like `x`, is added too, times `shared_weight` if that is given, float32 [..., 1].
    """
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it should be 'silu', 'gelu_tanh' or 'gelu'")
    inputs = (x, chosen, weights, *arrays_of(gate_up), *arrays_of(down), shared, shared_weight)
    return run(OPERATION, inputs, Options(activation), out, stream, device, workspace)[0]
