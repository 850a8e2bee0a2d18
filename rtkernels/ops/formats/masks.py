"""dense_mask and additive_mask: the tree's mask with an element for each pair of nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from rtkernels.dispatch.convert import dtype_name
from rtkernels.dispatch.operation import BITS, Array, ArraySpec, Call, Operation, Shape, Step, Variant, integer
from rtkernels.dispatch.run import run
from rtkernels.ops.attention.schedule import MAX_TOKENS, check_window
from rtkernels.ops.results import MAX_BUDGET, Tree, require_tree
from rtkernels.reference import formats as reference
from rtkernels.runtime.device import Device

_FLOATS = ("float32", "float16", "bfloat16", "float64")
_BY_WIDTH = {
    bits // 8: Variant("formats/masks.cuh", f"expand_mask<rtkernels::u{bits}>", 128) for bits in (8, 16, 32, 64)
}


class Options(NamedTuple):
    prefix_len: int
    dtype: str
    window: int | None = None


def mask_nodes(call: Call) -> int:
    """Takes the call's batch from the mask, and returns N."""
    nodes, words = call.split_batch(call.mask, "N, ceil(N / 32)")
    if not 1 <= nodes <= MAX_BUDGET + 1 or words != -(-nodes // 32):
        raise ValueError(f"tree.mask has shape {list(call.mask.shape)}; it should be [B, N, ceil(N / 32)]")
    return nodes


def _seen_and_hidden(dtype: str) -> Array:
    return np.array([True, False] if dtype == "bool" else [0, ml_dtypes.finfo(dtype).min], dtype)


class ExpandMask(Operation):
    inputs = {"tree.mask": BITS}
    outputs = {"mask": ArraySpec(("bool", *_FLOATS))}
    options = Options
    variants = tuple(_BY_WIDTH.values())

    def __init__(self, name: str, head_axis: Shape) -> None:
        self.name, self.head_axis = name, head_axis
        super().__init__()

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes = mask_nodes(call)
        return [(*call.batch_shape, *self.head_axis, nodes, options.prefix_len + nodes)]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return options.dtype

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        values = _seen_and_hidden(options.dtype)
        args = (
            call.mask,
            call.outputs["mask"],
            bool(self.head_axis),
            options.prefix_len,
            options.window or 0,
            *values.view(f"u{values.itemsize}"),
        )
        return [Step(_BY_WIDTH[values.itemsize], (call.mask.shape[-2], call.batch), args)]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        seen, hidden = _seen_and_hidden(options.dtype)
        return [np.where(reference.dense_mask(arrays[0], options.prefix_len, options.window), seen, hidden)]


DENSE, ADDITIVE = ExpandMask("dense_mask", ()), ExpandMask("additive_mask", (1,))


def dense_mask(tree: Tree, *, out: Any = None, stream: Any = None, device: Any = None) -> Any:
    """bool [B, N, N]: element [b, i, j] says whether node j is i or its ancestor."""
    return run(DENSE, (require_tree(tree).mask,), Options(0, "bool"), out, stream, device)[0]


def additive_mask(
    tree: Tree,
    prefix_len: int,
    dtype: Any,
    *,
    window: int | None = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """[B, 1, N, prefix_len + N], as transformers takes it: 0 where a node sees a token, else the type's minimum.

    transformers applies no sliding window to such a mask, so give the layer's as `window`. A node at position
    p = prefix_len + depth then sees only the positions above p - window.
    """
    options = Options(integer("prefix_len", prefix_len, 0, MAX_TOKENS), dtype_name(dtype), check_window(window))
    if options.dtype not in _FLOATS:
        raise TypeError(f"dtype is {options.dtype}; it should be one of {', '.join(_FLOATS)}")
    return run(ADDITIVE, (require_tree(tree).mask,), options, out, stream, device)[0]
