"""linear: a matrix product for few tokens, which streams the weights at the memory's rate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import (
    Array,
    Call,
    Operand,
    Operation,
    Serves,
    Shape,
    Step,
    TensorMap,
    Variant,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.aliases import may_overlap
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype, view
from rtkernels.ops.kv.store import token_views
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.reference import layers as reference
from rtkernels.runtime.device import Device

MAX_TOKENS, MAX_WIDTH = 256, 1 << 20

_FILE = "layers/sm90_linear.cuh"
_DEPTH, _NOT_GATED, _RING_BYTES = 64, -1, 224 << 10
_MOST_ROWS = {32: 192, 64: 192, 128: 192, 256: 128}
"""Of weights in a tile, by the most tokens that a kernel takes: the sums must fit the registers."""
_AHEAD_BYTES = 12 << 20
"""About what DRAM can deliver between one product's last load and the next one's first."""


def _variant(dtype: str, tokens: int, rows: int) -> Variant:
    slot_bytes, sums_bytes = 2 * _DEPTH * (rows + tokens), 4 * tokens * (rows + 4)
    slots = _RING_BYTES // slot_bytes
    shared = max(slots * slot_bytes, sums_bytes) + 1024
    entry = f"sm90_linear<{HALF_TYPES[dtype]}, {tokens}, {rows // 64}, {slots}, {shared}>"
    return Variant(_FILE, entry, 2 * rows + 32, shared, "sm_90a", Serves(dtype))


_VARIANTS = {
    (dtype, tokens, rows): _variant(dtype, tokens, rows)
    for dtype in HALF_TYPES
    for tokens, most_rows in _MOST_ROWS.items()
    for rows in range(128, most_rows + 1, 64)
}
_ARGUMENTS = Struct(
    _FILE,
    "Linear<rtkernels::bf16>",
    out=ARRAY,
    bias=ARRAY,
    ahead=ARRAY,
    ahead_rows="int32",
    ahead_row_bytes="int32",
    **dict.fromkeys(("tokens", "features", "tile_features", "steps", "slot_bytes", "activation", "constant"), "int32"),
)


class Options(NamedTuple):
    activation: str | None
    constant_weight: bool


class Tiling(NamedTuple):
    """A cluster takes this many features, and its blocks split k."""

    features: int
    splits: int

    @classmethod
    def choose(cls, features: int, halves: int, steps: int, most_rows: int, device: Device) -> "Tiling":
        """One wave of blocks, whose tiles are tall, as each tile reads x again from L2."""
        tall_tiles = -(-features * halves // 128)
        fitting = (n for n in (3, 2) if n <= steps and n * tall_tiles <= device.sms_for_clusters(n))
        clusters = device.sms_for_clusters(splits := next(fitting, 1)) // splits
        return cls(min(-(-features // (clusters * PIECE)) * PIECE, most_rows // halves), splits)


def _rows_ahead(weight: Operand | None) -> Operand | None:
    """Spread evenly, they spare each of the next product's blocks a part of each load."""
    if weight is None or weight.layout.nbytes <= _AHEAD_BYTES:  # its own rings take that before their wait
        return None
    (rows, width), (stride, step) = weight.shape, weight.layout.strides
    every = -(-weight.layout.nbytes // _AHEAD_BYTES)
    return view(weight, (-(-rows // every), width), (every * stride, step))


class Linear(Operation):
    name = "linear"
    inputs = {"x": VALUES, "weight": VALUES, "bias": optional(VALUES), "next_weight": optional(VALUES)}
    outputs = {"product": VALUES}
    options = Options
    variants = tuple(_VARIANTS.values())
    sees_addresses = True

    def resolve_aliases(
        self, inputs: tuple[Any, ...], options: Options, out: tuple[Any, ...] | None
    ) -> tuple[tuple[Any, ...], Options]:
        if out is not None and may_overlap(out[0], *inputs[:2]):
            raise ValueError("out overlaps x or weight, which are still read while it is written; pass another array")
        return inputs, options

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        depth, halves = check_width(call.x, "K", PIECE, MAX_WIDTH), 2 if options.activation else 1
        shape = call.weight.shape
        if len(shape) != 2 or shape[1] != depth or shape[0] % (halves * PIECE) or not 0 < shape[0] <= MAX_WIDTH:
            raise ValueError(
                f"weight has shape {list(shape)}; it should be [N, {depth}], as x is {depth} wide, with N a "
                f"multiple of {halves * PIECE} up to {MAX_WIDTH}"
            )
        call.weight.expect_dtype_of(call.x)
        if call.bias is not None:
            call.bias.expect(shape[:1], "one value for each row of weight")
            call.bias.expect_dtype_of(call.x)
        if (ahead := call.next_weight) is not None:
            if len(ahead.shape) != 2 or ahead.shape[1] % PIECE or ahead.shape[1] > MAX_WIDTH:
                raise ValueError(
                    f"next_weight has shape {list(ahead.shape)}; it should be [N, K], with K a multiple of {PIECE} up "
                    f"to {MAX_WIDTH}"
                )
            ahead.expect_dtype_of(call.x)
        if (tokens := call.x.layout.size // depth) > MAX_TOKENS:
            raise ValueError(f"x holds {tokens} tokens; it should hold at most {MAX_TOKENS}. Use cuBLAS for more")
        return [(*call.x.shape[:-1], shape[0] // halves)]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.x.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        dtype, weight, depth = gpu_dtype(call.x), call.weight, call.x.shape[-1]
        if device.arch != "sm_90a":
            raise ValueError(f"linear needs a Hopper GPU, and {device} is {device.name}; use cuBLAS")
        if not call.x.layout.size:
            return []
        (x, out), outer, tokens = token_views((call.x, call.outputs["product"]), call.x.shape[:-1])
        x_stride, weight_stride = x.layout.strides[1] if tokens > 1 else depth, weight.layout.strides[0]
        next_stride = call.next_weight.layout.strides[0] if call.next_weight else 0
        for one, stride in (
            (call.x, x_stride),
            (weight, weight_stride),
            (call.bias, 0),
            (call.next_weight, next_stride),
        ):
            if one is not None and (outer > 1 or stride < 0 or stride % PIECE or not one.layout.dense_rows):
                raise ValueError(
                    f"{one.name} has strides {one.layout.strides} (in elements); its rows, and those of out, should be "
                    "dense, evenly spaced and a multiple of 16 bytes apart. Pass a contiguous copy"
                )

        features, steps, halves = out.shape[-1], -(-depth // _DEPTH), 2 if options.activation else 1
        bucket, box_tokens = next(most for most in _MOST_ROWS if tokens <= most), -(-tokens // 8) * 8
        tiling = Tiling.choose(features, halves, steps, _MOST_ROWS[bucket], device)
        rows = tiling.features * halves
        ahead = _rows_ahead(call.next_weight)
        ahead_rows, ahead_width = ahead.shape if ahead else (0, 0)
        arguments = _ARGUMENTS(
            out=view(out, out.shape[1:], out.layout.strides[1:]),
            bias=call.bias,
            ahead=ahead,
            ahead_rows=ahead_rows,
            ahead_row_bytes=2 * ahead_width,
            tokens=tokens,
            features=features,
            tile_features=tiling.features,
            steps=steps,
            slot_bytes=2 * _DEPTH * (rows + box_tokens),
            activation=list(reference.ACTIVATIONS).index(options.activation) if options.activation else _NOT_GATED,
            constant=options.constant_weight,
        )
        weight_strides = (2 * weight_stride, 2 * weight_stride * features, 0)
        maps = (
            TensorMap(weight, (depth, features, halves, 1), weight_strides, (_DEPTH, tiling.features, halves, 1)),
            TensorMap(x, (depth, tokens, 1, 1), (2 * x_stride, 0, 0), (_DEPTH, box_tokens, 1, 1)),
        )
        variant = _VARIANTS[dtype, bucket, 128 if rows <= 128 else 192]
        grid = (tiling.splits, -(-features // tiling.features))
        return [Step(variant, grid, (arguments, *maps), tiling.splits if tiling.splits > 1 else None)]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, weight, bias, _ = arrays
        return [reference.linear(x, weight, bias, options.activation)]


OPERATION = Linear()


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    constant_weight: bool = False,
    next_weight: Any = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """x @ weight.T + bias, [..., N], for `x` [..., K] of at most 256 tokens, `weight` [N, K] and `bias` [N].

    With an `activation`, it is `gated_activation` of that, [..., N / 2]. K and the result's width are multiples of 8.
    All arrays are bfloat16, all float16, or on the CPU all float32. The GPU must be a Hopper. `constant_weight`
    promises that no kernel which may still be running writes `weight`, so that it can be read before the PDL wait.
    `next_weight` is that of the product that follows. It changes no result, but L2 fetches part of it as this one ends.
    """
    if activation is not None and (not isinstance(activation, str) or activation not in reference.ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; it should be None, 'silu', 'gelu_tanh' or 'gelu'")
    options = Options(activation, bool(constant_weight))
    return run(OPERATION, (x, weight, bias, next_weight), options, out, stream, device)[0]
