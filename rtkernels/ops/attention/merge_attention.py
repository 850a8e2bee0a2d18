"""merge_attention: the attention over two sets of tokens, from that over each."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array, ArraySpec, Call, NoOptions, Operation, Serves, Shape, Step, Variant
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.kv.store import token_views
from rtkernels.ops.layers.base import MAX_HEADS, PIECE, VALUES, check_width
from rtkernels.reference import sparse as reference
from rtkernels.runtime.device import Device

MAX_HEAD_SIZE = 1024

_FILE, _THREADS = "attention/merge_attention.cuh", 256
_VARIANTS = {
    dtype: Variant(_FILE, f"merge_attention<{name}, {_THREADS}>", _THREADS, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
}
_ARRAYS = ("o", "lse", "other_o", "other_lse", "out")
_ARGUMENTS = Struct(
    _FILE,
    "TwoResults<rtkernels::bf16>",
    **dict.fromkeys(("o", "other_o", "lse", "other_lse", "out"), ARRAY),
    **dict.fromkeys(("heads", "pieces"), "uint32"),
)
_LSE = ArraySpec(("float32",), batched=False)


class MergeAttention(Operation):
    name = "merge_attention"
    inputs = {"o": VALUES, "lse": _LSE, "other_o": VALUES, "other_lse": _LSE}
    outputs = {"merged": VALUES}
    variants = tuple(_VARIANTS.values())

    def output_shapes(self, call: Call, options: NoOptions) -> Sequence[Shape]:
        check_width(call.o, "H, D", PIECE, MAX_HEAD_SIZE)
        if call.o.shape[-2] > MAX_HEADS:
            raise ValueError(f"o has {call.o.shape[-2]} heads; it should have at most {MAX_HEADS}")
        call.other_o.expect(call.o.shape, "like o")
        call.other_o.expect_dtype_of(call.o)
        for lse in (call.lse, call.other_lse):
            lse.expect(call.o.shape[:-1], "one for each head of o")
        return [call.o.shape]

    def output_dtype(self, call: Call, name: str, options: NoOptions) -> str:
        return call.o.layout.dtype_name

    def steps(self, call: Call, options: NoOptions, device: Device) -> Sequence[Step]:
        variant, (*tokens, heads, size) = _VARIANTS[gpu_dtype(call.o)], call.o.shape
        if not call.o.layout.size:
            return []
        arrays, outer, inner = token_views((*call.inputs, call.outputs["merged"]), tuple(tokens))
        arguments = _ARGUMENTS(**dict(zip(_ARRAYS, arrays, strict=True)), heads=heads, pieces=size // PIECE)
        return [Step(variant, (inner, -(-heads * size // (PIECE * _THREADS)), outer), [arguments])]

    def reference(self, arrays: Sequence[Array], options: NoOptions) -> Sequence[Array]:
        return [reference.merge_attention(*arrays)]


OPERATION = MergeAttention()


def merge_attention(
    o: Any, lse: Any, other_o: Any, other_lse: Any, *, out: Any = None, stream: Any = None, device: Any = None
) -> Any:
    """The attention over two sets of tokens, from each one's `o` [..., H, D] and `lse` [..., H].

    Those are what an attention returns with `return_lse`. Give the sinks to only one. `out` may be either `o`.
    """
    return run(OPERATION, (o, lse, other_o, other_lse), NoOptions(), out, stream, device)[0]
