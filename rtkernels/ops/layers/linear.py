"""linear: a matrix product in which a token's bits depend on no other token. For few, it runs at the memory's rate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import Array, Call, Operand, Operation, Shape, Step, optional
from rtkernels.dispatch.run import run
from rtkernels.ops.backends import check_backend, takes_hopper
from rtkernels.ops.kv.aliases import may_overlap
from rtkernels.ops.kv.layouts import gpu_dtype, view
from rtkernels.ops.kv.store import token_views
from rtkernels.ops.layers import linear_hopper, linear_portable
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.ops.layers.linear_product import MAX_PARTS, PLAIN, Product
from rtkernels.reference import layers as reference
from rtkernels.runtime.device import Device

MAX_TOKENS, MAX_WIDTH = 1 << 24, 1 << 20
_ABSENT = (None,) * (MAX_PARTS - 1)
_SMALL_WEIGHT_BYTES = 9_000_000
"""Below this, the portable kernel is the faster on Hopper too, as it starts and ends sooner."""


class Options(NamedTuple):
    activation: str | None
    constant_weight: bool
    backend: str


def parts(call: Call, name: str) -> list[Operand]:
    return [one for one in call.inputs if one.name.partition("[")[0] == name]


def _check_weights(call: Call, depth: int, columns: int, gated: bool) -> int:
    """With their biases. Returns the number of rows in all."""
    weights, biases = parts(call, "weight"), parts(call, "bias")
    multiple = 2 * PIECE if gated and len(weights) == 1 else PIECE
    for one in weights:
        shape = one.shape
        if len(shape) != 2 or shape[1] != columns or shape[0] % multiple or not 0 < shape[0] <= MAX_WIDTH:
            raise ValueError(
                f"{one.name} has shape {list(shape)}; it should be [N, {columns}], as x is {depth} wide, with N a "
                f"multiple of {multiple} up to {MAX_WIDTH}"
            )
    if gated and len(weights) > 2:
        raise ValueError(f"weight holds {len(weights)} arrays; with an activation it should be one, or (gate, up)")
    if gated:
        weights[-1].expect(weights[0].shape, "as gate and up should be alike")
    if biases and len(biases) != len(weights):
        raise ValueError(f"bias should hold as many arrays as weight, {len(weights)}, and holds {len(biases)}")
    for bias, weight in zip(biases, weights, strict=False):
        bias.expect(weight.shape[:1], f"one value for each row of {weight.name}")
    return sum(one.shape[0] for one in weights)


def _check_next_weights(weights: Sequence[Operand]) -> None:
    for one in weights:
        if len(one.shape) != 2 or one.shape[1] * one.layout.dtype.itemsize % (2 * PIECE) or one.shape[1] > MAX_WIDTH:
            raise ValueError(
                f"{one.name} has shape {list(one.shape)}; it should be [N, K], with K a multiple of {PIECE} up "
                f"to {MAX_WIDTH}"
            )
        one.expect((one.shape[0], weights[0].shape[1]), "as all arrays of next_weight should have one K")


class Linear(Operation):
    name = "linear"
    inputs = {"x": VALUES} | {
        f"{name}[{part}]" if part else name: optional(VALUES) if part or name != "weight" else VALUES
        for name in ("weight", "bias", "next_weight")
        for part in range(MAX_PARTS)
    }
    outputs = {"product": VALUES}
    options = Options
    variants = (*linear_hopper.variants(PLAIN), *linear_portable.variants(PLAIN))
    sees_addresses = True
    max_tokens = MAX_TOKENS

    def resolve_aliases(
        self, inputs: tuple[Any, ...], options: Options, out: tuple[Any, ...] | None
    ) -> tuple[tuple[Any, ...], Options]:
        if out is not None and may_overlap(out[0], *inputs[: 1 + MAX_PARTS]):
            raise ValueError("out overlaps x or weight, which are still read while it is written; pass another array")
        return inputs, options

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        depth = check_width(call.x, "K", PIECE, MAX_WIDTH)
        rows = _check_weights(call, depth, self.columns(call), bool(options.activation))
        _check_next_weights(parts(call, "next_weight"))
        self.check_types(call)
        if (tokens := call.x.layout.size // depth) > self.max_tokens:
            raise ValueError(f"x holds {tokens} tokens; it should hold at most {self.max_tokens}")
        return [(*call.x.shape[:-1], rows // 2 if options.activation else rows)]

    def columns(self, call: Call) -> int:
        """Of a weight."""
        return call.x.shape[-1]

    def check_types(self, call: Call) -> None:
        for one in call.inputs:
            one.expect_dtype_of(call.x)

    def with_format(self, call: Call, product: Product) -> Product:
        return product

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.x.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        dtype, depth, is_hopper = gpu_dtype(call.x), call.x.shape[-1], takes_hopper(options.backend, device)
        if not call.x.layout.size:
            return []
        (x, out), outer, tokens = token_views((call.x, call.outputs["product"]), call.x.shape[:-1])
        x_stride = x.layout.strides[1] if tokens > 1 else depth
        for one in (call.x, *parts(call, "weight"), *parts(call, "bias"), *parts(call, "next_weight")):
            stride = x_stride if one is call.x else one.layout.strides[0] if len(one.shape) == 2 else 0
            if outer > 1 or stride < 0 or stride * one.layout.dtype.itemsize % 16 or not one.layout.dense_rows:
                raise ValueError(
                    f"{one.name} has strides {one.layout.strides} (in elements); its rows, and those of out, should be "
                    "dense, evenly spaced and a multiple of 16 bytes apart. Pass a contiguous copy"
                )

        product = Product(
            dtype,
            view(x, (tokens, depth), (x_stride, 1)),
            parts(call, "weight"),
            parts(call, "bias"),
            view(out, out.shape[1:], out.layout.strides[1:]),
            options.activation,
            options.constant_weight,
        )
        product = self.with_format(call, product)
        is_small = 2 * sum(product.widths) * product.halves * depth < _SMALL_WEIGHT_BYTES
        if is_hopper and linear_hopper.serves(product) and (options.backend == "hopper" or not is_small):
            return linear_hopper.steps(product, parts(call, "next_weight"), device, call)
        return [linear_portable.step(product, device)]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        weights, biases = ([one for one in arrays[at : at + MAX_PARTS] if one is not None] for at in (1, 1 + MAX_PARTS))
        weight = np.concatenate(weights) if len(weights) > 1 else weights[0]
        return [reference.linear(arrays[0], weight, np.concatenate(biases) if biases else None, options.activation)]


OPERATION = Linear()


def check_options(activation: Any, constant_weight: Any, backend: Any) -> Options:
    if activation is not None and (not isinstance(activation, str) or activation not in reference.ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; it should be None, 'silu', 'gelu_tanh' or 'gelu'")
    return Options(activation, bool(constant_weight), check_backend(backend))


def spread(name: str, value: Any) -> tuple[Any, ...]:
    """An argument's MAX_PARTS inputs. A long list is one array in plain Python, as no weight has few rows."""
    if not isinstance(value, (tuple, list)) or len(value) >= PIECE:
        return value, *_ABSENT
    if not 0 < len(value) <= MAX_PARTS:
        raise ValueError(f"{name} holds {len(value)} arrays; it should be an array, or a tuple of up to {MAX_PARTS}")
    for part, one in enumerate(value):
        if one is None:
            raise TypeError(f"{name}[{part}] is None; it should be an array")
    return (*value, *_ABSENT)[:MAX_PARTS]


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    constant_weight: bool = False,
    next_weight: Any = None,
    backend: str = "auto",
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """x @ weight.T + bias, [..., N], for `x` [..., K], `weight` [N, K] and `bias` [N].

    With an `activation`, it is `gated_activation` of that, [..., N / 2]. K and the result's width are multiples of 8.
    `weight` may be a tuple of up to 4 arrays [N_i, K], which stands for their rows one after another, and `bias` is
    then a tuple too. With an `activation`, that tuple is (gate, up).

    All arrays are bfloat16, all float16, or on the CPU all float32. `constant_weight` promises that no kernel which may
    still be running writes `weight`, so that it can be read before the PDL wait. `next_weight` is the `weight` of the
    next product. It changes no result, but L2 may fetch part of it as this one ends.

    `backend` is "hopper", "portable", or "auto" for the first where the GPU is one and the weight isn't small. On one
    kind of GPU and one backend, a token's result has the same bits among any number of other tokens, at any place.
    K and N are at most 2^20, and `out` mustn't overlap `x` or `weight`. A tuple gives the bits of its concatenation.
    """
    options = check_options(activation, constant_weight, backend)
    inputs = (x, *spread("weight", weight), *spread("bias", bias), *spread("next_weight", next_weight))
    return run(OPERATION, inputs, options, out, stream, device)[0]
