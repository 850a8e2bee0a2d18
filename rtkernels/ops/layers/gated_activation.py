"""gated_activation: the middle of a gated MLP, such as SwiGLU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import Array, Call, Operation, Serves, Shape, Step, Variant
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.kv.store import token_views
from rtkernels.ops.layers.base import PIECE, VALUES, check_width
from rtkernels.reference import layers as reference
from rtkernels.runtime.device import Device

MAX_WIDTH = 1 << 24

_FILE = "layers/gated_activation.cuh"
_THREADS = 128
_VARIANTS = {
    (dtype, activation): Variant(
        _FILE, f"gated_activation<{name}, {number}, {_THREADS}>", _THREADS, serves=Serves(dtype)
    )
    for dtype, name in HALF_TYPES.items()
    for number, activation in enumerate(reference.ACTIVATIONS)
}
_ARGUMENTS = Struct(_FILE, "GatedActivation<rtkernels::bf16>", x=ARRAY, out=ARRAY, pieces="uint32")


class Options(NamedTuple):
    activation: str


class GatedActivation(Operation):
    name = "gated_activation"
    inputs = {"x": VALUES}
    outputs = {"gated": VALUES}
    options = Options
    variants = tuple(_VARIANTS.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        return [(*call.x.shape[:-1], check_width(call.x, "2 * I", 2 * PIECE, MAX_WIDTH) // 2)]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.x.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        variant = _VARIANTS[gpu_dtype(call.x), options.activation]
        if not call.x.layout.size:
            return []
        (x, out), outer, inner = token_views((call.x, call.outputs["gated"]), call.x.shape[:-1])
        pieces = out.shape[-1] // PIECE
        return [Step(variant, (inner, -(-pieces // variant.threads), outer), [_ARGUMENTS(x=x, out=out, pieces=pieces)])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        return [reference.gated_activation(arrays[0], options.activation)]


OPERATION = GatedActivation()


def gated_activation(
    x: Any, *, activation: str = "silu", out: Any = None, stream: Any = None, device: Any = None
) -> Any:
    """activation(gate) * up, [..., I], where `x` [..., 2 * I] holds gate and then up. I is a multiple of 8.

    `activation` is "silu", "gelu_tanh" or "gelu". `x` and the result are bfloat16 or float16, or on the CPU float32.
    """
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; it should be 'silu', 'gelu_tanh' or 'gelu'")
    return run(OPERATION, (x,), Options(activation), out, stream, device)[0]
