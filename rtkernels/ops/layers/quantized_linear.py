"""quantized_linear: `linear` with fp8 or int4 weights, which are dequantised on their way to the tensor cores."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array, Call, optional
from rtkernels.dispatch.run import run
from rtkernels.ops.layers import linear, linear_hopper, linear_portable
from rtkernels.ops.layers.base import VALUES
from rtkernels.ops.layers.linear import Linear, Options, check_options, parts, spread
from rtkernels.ops.layers.linear_product import MAX_PARTS, QUANTIZED, Product
from rtkernels.ops.layers.quantized import PACKED, SCALES, ZERO_POINTS, Quantized, Weight, arrays_of, quantization
from rtkernels.reference.layers import dequantize

_SPECS = {
    "weight": optional(PACKED),
    "bias": optional(VALUES),
    "next_weight": optional(PACKED._replace(dtypes=(*PACKED.dtypes, *VALUES.dtypes))),
    "scales": SCALES,
    "zero_points": ZERO_POINTS,
}


def _weights(call: Call) -> list[Weight]:
    suffixes = [one.name.removeprefix("weight") for one in parts(call, "weight")]
    return [Weight(*(getattr(call, name + one) for name in ("weight", "scales", "zero_points"))) for one in suffixes]


class QuantizedLinear(Linear):
    name = "quantized_linear"
    inputs = (
        {"x": VALUES}
        | {f"{name}[{part}]" if part else name: spec for name, spec in _SPECS.items() for part in range(MAX_PARTS)}
        | {"weight": PACKED}
    )
    variants = (*linear_hopper.variants(*QUANTIZED), *linear_portable.variants(*QUANTIZED))
    max_tokens = 1 << 21

    def columns(self, call: Call) -> int:
        return call.x.shape[-1] // (8 if _weights(call)[0].bits == 4 else 1)

    def check_types(self, call: Call) -> None:
        for bias in parts(call, "bias"):
            bias.expect_dtype_of(call.x)
        (first, *_) = weights = _weights(call)
        for one in weights:
            one.values.expect_dtype_of(first.values)
            one.check_format(call.x)
            assert one.scales and first.scales
            one.scales.expect_dtype_of(first.scales)
            if one.scales.shape[1] != first.scales.shape[1] or (one.zero_points is None) != (first.zero_points is None):
                raise ValueError(f"{one.values.name} has other groups or zero points than weight; they should be alike")

    def with_format(self, call: Call, product: Product) -> Product:
        weights = _weights(call)
        moved, group = [one.as_moved(product.dtype) for one in weights], 1 << weights[0].group_bits
        return product._replace(
            weights=moved, format=weights[0].format, quantization=quantization(weights), group=group
        )

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, *rest = arrays
        values, biases, _, scales, zero_points = (rest[at : at + MAX_PARTS] for at in range(0, len(rest), MAX_PARTS))
        weights: list[Any] = [
            None if one[0] is None else dequantize(*one, x.dtype)
            for one in zip(values, scales, zero_points, strict=True)
        ]
        return linear.OPERATION.reference([x, *weights, *biases], options)


OPERATION = QuantizedLinear()


def quantized_linear(
    x: Any,
    weight: Quantized | Sequence[Quantized],
    bias: Any = None,
    *,
    activation: str | None = None,
    constant_weight: bool = False,
    next_weight: Any = None,
    backend: str = "auto",
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """`linear`, where `weight` is a `Quantized`, or a tuple of up to 4 of one format. `x` stays in 16 bits.

    Each weight is rounded to the type of `x`, as in a dequantised copy of the model, and the sums are float32. In
    bfloat16 a scale counts to 16 bits, and its size is from 2^-60 to 2^30. The Hopper backend rounds no fp8 weight, and
    leaves blocks of under 128 along K to the portable one. A token's bits depend on no other token.
    `next_weight` holds arrays of any format, such as a `Quantized`'s `values`. On Hopper the scratch is a copy of `x`.
    """
    weights = spread("weight", weight)
    for one in weights:
        if not isinstance(one, Quantized) and (one is not None or weight is None):
            raise TypeError(f"weight holds a {type(one).__name__}; it should be a Quantized, or a tuple of those")
    values, scales, zero_points = zip(*map(arrays_of, weights), strict=True)
    inputs = (x, *values, *spread("bias", bias), *spread("next_weight", next_weight), *scales, *zero_points)
    return run(OPERATION, inputs, check_options(activation, constant_weight, backend), out, stream, device, workspace)[
        0
    ]
