"""The short causal convolution of recurrent layers: over a tree, a text, or an accepted path."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import Array, Call, Operand, Serves, Shape, Step, Variant, optional
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, aligned, gpu_dtype, view
from rtkernels.ops.kv.store import check_flag
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.ops.recurrent.requests import REQUESTS, TOKENS, Route, Routed, path_arrays, tree_arrays
from rtkernels.ops.results import Accepted, Tree
from rtkernels.reference import recurrent as reference
from rtkernels.runtime.device import Device

MAX_TAPS, MAX_CHANNELS = 8, 1 << 24

_FILE, _THREADS = "recurrent/conv.cuh", 128
_CONVOLVE = {
    (dtype, taps): Variant(_FILE, f"conv<{name}, {taps}, {_THREADS}>", _THREADS, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
    for taps in range(2, MAX_TAPS + 1)
}
_SHIFT = {
    dtype: Variant(_FILE, f"shift_tail<{name}, {_THREADS}>", _THREADS, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
}
_ARGUMENTS = Struct(
    _FILE,
    "Conv<rtkernels::bf16>",
    **dict.fromkeys(("x", "weight", "bias", "tail", "out", "parents"), ARRAY),
    requests=REQUESTS,
    **dict.fromkeys(("pieces", "taps", "silu"), "int32"),
)
_WEIGHT = VALUES._replace(alignment=1)


class Options(NamedTuple):
    activation: str | None
    after_commit: bool = False


def _flat(weight: Operand) -> Operand:
    if weight.layout.strides != (weight.shape[1], 1):
        raise ValueError(f"weight has strides {weight.layout.strides} (in elements); pass a contiguous copy")
    return aligned(view(weight, (weight.layout.size,), (1,)), 16)


class Conv(Routed):
    options = Options

    def __init__(self, route: Route) -> None:
        weights = {} if route == Route.PATH else {"weight": _WEIGHT, "bias": optional(_WEIGHT)}
        self.variants = (*_CONVOLVE.values(),) * (route != Route.PATH) + (*_SHIFT.values(),) * (route != Route.TREE)
        super().__init__("conv", route, {"x": TOKENS, **weights}, "tail", VALUES)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes, _ = call.split_batch(call.x, "N, C")
        channels, tail = check_width(call.x, "N, C", PIECE, MAX_CHANNELS), call.tail
        if len(tail.shape) != 3 or tail.shape[2] != channels or not 0 < tail.shape[1] < MAX_TAPS:
            wanted = f"[slots, W - 1, {channels}], with W from 2 to {MAX_TAPS}"
            raise ValueError(f"tail has shape {list(tail.shape)}; it should be {wanted}")
        tail.expect_dtype_of(call.x)
        self.check_route(call, nodes)
        if self.route == Route.PATH:
            return []
        for operand, shape in ((call.weight, (channels, tail.shape[1] + 1)), (call.bias, (channels,))):
            if operand is not None:
                operand.expect(shape, "to match tail")
                operand.expect_dtype_of(call.x)
        return [call.x.shape]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.x.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        dtype, (nodes, channels) = gpu_dtype(call.x), call.x.shape[-2:]
        if not call.x.layout.size:
            return []
        arguments = _ARGUMENTS(
            **{name: getattr(call, name, None) for name in ("x", "bias", "tail", "parents")},
            weight=None if self.route == Route.PATH else _flat(call.weight),
            out=call.outputs.get("mixed"),
            requests=self.requests(call, nodes, options.after_commit),
            pieces=channels // PIECE,
            taps=(taps := call.tail.shape[1] + 1),
            silu=options.activation is not None,
        )
        blocks = -(-channels // (PIECE * _THREADS))
        convolve = Step(_CONVOLVE[dtype, taps], (nodes, blocks, call.batch), [arguments])
        shift = Step(_SHIFT[dtype], (1, blocks, call.batch), [arguments])
        return [convolve] * (self.route != Route.PATH) + [shift] * (self.route != Route.TREE)

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        given = self.named(arrays)
        mixed = np.zeros_like(given.x)
        for request, tail, nodes, parents in self.each_request(given):
            x = given.x[request, nodes]
            if self.route != Route.PATH:
                mixed[request, nodes] = reference.conv(x, given.weight, given.bias, tail, parents, options.activation)
            if self.route != Route.TREE:
                reference.shift_tail(x, tail)
        return [mixed] * len(self.outputs)


_TREE, _EXTEND, _COMMIT = map(Conv, Route)


def _options(activation: Any) -> Options:
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise ValueError(f"activation is {activation!r}; it should be 'silu' or None")
    return Options(activation)


def tree_conv(
    x: Any,
    weight: Any,
    bias: Any,
    tail: Any,
    slots: Any,
    tree: Tree,
    *,
    activation: str | None = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """A depthwise causal convolution of `x` [B, N, C], in which a node follows its ancestors. Changes no input.

    `weight` is [C, W], oldest input first, as `torch.nn.Conv1d` has it. `bias` is [C] or None, and `activation` "silu"
    or None. `tail` [slots, W - 1, C] holds each text's last inputs, oldest first, and zeros for a new text. All are
    bfloat16 or float16, or on the CPU float32. C is a multiple of 8, and W from 2 to 8. On a GPU `weight` is
    contiguous, and starts on a 16-byte boundary.

    Request b has `tail[slots[b]]`. Unused nodes get zeros, and so does a request whose slot is negative.
    """
    return run(_TREE, (x, weight, bias, tail, slots, *tree_arrays(tree)), _options(activation), out, stream, device)[0]


def extend_conv(
    x: Any,
    weight: Any,
    bias: Any,
    tail: Any,
    slots: Any,
    counts: Any,
    *,
    activation: str | None = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """`tree_conv` of consecutive tokens, such as a prompt's: the first `counts[b]` of each row. `tail` moves past them,
    so no two requests may have one slot."""
    return run(_EXTEND, (x, weight, bias, tail, slots, counts), _options(activation), out, stream, device)[0]


def commit_conv(
    x: Any,
    tail: Any,
    slots: Any,
    accepted: Accepted,
    *,
    after_commit: bool = False,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Move `tail` past the accepted path of the nodes `x` that `tree_conv` was given. `after_commit` is as for
    `commit_recurrence`."""
    options = Options(None, check_flag("after_commit", after_commit))
    run(_COMMIT, (x, tail, slots, *path_arrays(accepted)), options, None, stream, device)
