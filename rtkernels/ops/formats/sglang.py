"""to_sglang and accepted_to_sglang: a tree and an accepted path in SGLang's arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch import run as dispatch
from rtkernels.dispatch.convert import as_array, shape_of
from rtkernels.dispatch.operation import (
    BITS,
    COUNT,
    INDEX,
    INT32,
    Array,
    ArraySpec,
    Call,
    Operation,
    Shape,
    Step,
    Variant,
    refuse_where,
)
from rtkernels.ops.formats.masks import mask_nodes
from rtkernels.ops.results import Accepted, Tree, in_order, require_tree
from rtkernels.reference import formats as reference
from rtkernels.runtime.array import DeviceArray, is_device_array
from rtkernels.runtime.device import Device
from rtkernels.runtime.operands import Operands

_MODES = ("qlen_only", "full")
_INT64 = ArraySpec(("int64",))


class SglangTree(NamedTuple):
    positions: Any
    retrieve_index: Any
    retrieve_next_token: Any
    retrieve_next_sibling: Any
    tree_mask: Any


class SglangAccepted(NamedTuple):
    predicts: Any
    accept_index: Any
    accept_token_num: Any


class ToSglang(Operation):
    """Its options are whether the mask is full, and that mask's length."""

    name = "to_sglang"
    inputs = {
        "tree.depths": INDEX,
        "tree.first_child": INDEX,
        "tree.next_sibling": INDEX,
        "tree.mask": BITS,
        "prefix_lens": COUNT,
    }
    outputs = {
        "positions": ArraySpec(("int64",), batched=False),
        **dict.fromkeys(SglangTree._fields[1:4], _INT64),
        "tree_mask": ArraySpec(("bool",), batched=False),
    }
    variants = (Variant("formats/sglang.cuh", "to_sglang", 128),)

    def output_shapes(self, call: Call, options: tuple[bool, int]) -> Sequence[Shape]:
        nodes = mask_nodes(call)
        rows, least = (*call.batch_shape, nodes), call.batch * nodes * nodes
        for operand in call.inputs[:3]:
            operand.expect(rows, "like tree.mask")
        call.expect_per_request(call.prefix_lens)
        return [(call.batch * nodes,), rows, rows, rows, (max(options[1], least),)]

    def steps(self, call: Call, options: tuple[bool, int], device: Device) -> Sequence[Step]:
        tree_mask = call.outputs[-1].layout
        if not tree_mask.contiguous:
            raise ValueError(f"out.tree_mask has strides {tree_mask.strides}; it should be contiguous")
        args = (*call.inputs, call.outputs, options[0], tree_mask.size)
        return [Step(self.variants[0], (call.mask.shape[-2], call.batch), args)]

    def check_values(self, arrays: Sequence[Array], options: tuple[bool, int]) -> None:
        pass

    def reference(self, arrays: Sequence[Array], options: tuple[bool, int]) -> Sequence[Array]:
        depths, first_child, next_sibling, mask, prefix_lens = arrays
        return reference.to_sglang(depths, first_child, next_sibling, mask, prefix_lens, options[0])


class AcceptedToSglang(Operation):
    """Its option is the shape of the tree's tokens."""

    name = "accepted_to_sglang"
    inputs = {"accepted.counts": COUNT, "accepted.path": INDEX, "accepted.tokens": INDEX}
    outputs = {"predicts": ArraySpec(("int32",), batched=False), "accept_index": INT32, "accept_token_num": INT32}
    variants = (Variant("formats/sglang.cuh", "accepted_to_sglang", 128),)

    def output_shapes(self, call: Call, tree_shape: Shape) -> Sequence[Shape]:
        call.split_batch(call.path, "L + 1")
        if not tree_shape or tree_shape[:-1] != call.batch_shape:
            raise ValueError(f"tree.tokens has shape {list(tree_shape)}; its batch should be {list(call.batch_shape)}")
        call.tokens.expect(call.path.shape, "like accepted.path")
        call.expect_per_request(call.counts)
        return [(call.batch * tree_shape[-1],), call.path.shape, call.batch_shape]

    def steps(self, call: Call, tree_shape: Shape, device: Device) -> Sequence[Step]:
        return [Step(self.variants[0], call.batch, (*call.inputs, call.outputs, tree_shape[-1], call.path.shape[-1]))]

    def check_values(self, arrays: Sequence[Array], tree_shape: Shape) -> None:
        counts, path, _ = arrays
        length, nodes = path.shape[-1], tree_shape[-1]
        refuse_where("accepted.counts", counts, (counts < 0) | (counts > length), f"it should be from 0 to {length}")
        visited = np.arange(length) < (counts[..., None] if path.ndim > 1 else counts)
        refuse_where(
            "accepted.path",
            path,
            visited & ((path < 0) | (path >= nodes)),
            f"it should be one of the tree's {nodes} nodes",
        )

    def reference(self, arrays: Sequence[Array], tree_shape: Shape) -> Sequence[Array]:
        counts, path, tokens = arrays
        return reference.accepted_to_sglang(counts, path, tokens, tree_shape[-1])


TO_SGLANG, ACCEPTED_TO_SGLANG = ToSglang(), AcceptedToSglang()


def to_sglang(
    tree: Tree,
    prefix_lens: Any,
    *,
    mask_mode: str = "qlen_only",
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> SglangTree:
    """The arrays that SGLang's verify step takes. `mask_mode` is "qlen_only" or "full".

    The full mask's size depends on the lengths. So for device arrays it waits for them, unless `out=` has a
    `tree_mask`, which may be longer than needed.
    """
    if mask_mode not in _MODES:
        raise ValueError(f"mask_mode is {mask_mode!r}; it should be 'qlen_only' or 'full'")
    outs = None if out is None else in_order(out, "SglangTree", ToSglang.outputs)
    inputs = (require_tree(tree).depths, tree.first_child, tree.next_sibling, tree.mask, prefix_lens)
    length = 0
    if mask_mode == "full":
        has_room = outs is not None and is_device_array(outs[-1])
        length = (
            int(np.prod(shape_of("out.tree_mask", outs[-1])))
            if outs and has_room
            else _full_length(tree, prefix_lens, stream)
        )
    return SglangTree(*dispatch.run(TO_SGLANG, inputs, (mask_mode == "full", length), outs, stream, device))


def _full_length(tree: Tree, prefix_lens: Any, stream: Any) -> int:
    if is_device_array(prefix_lens):
        lengths = DeviceArray(prefix_lens)
        on = Operands([lengths, tree.mask], [False, False]).stream(stream, lengths._buffer.device)
        if on._capturing():
            raise ValueError(
                "mask_mode='full' needs out= in a graph capture, as the mask's size depends on the lengths"
            )
        on.synchronize()
        prefix_lens = lengths.numpy()
    *batch, nodes = shape_of("tree.depths", tree.depths) or (0,)
    prefixes = as_array("prefix_lens", prefix_lens)
    if prefixes.dtype.kind not in "iu":
        return 0  # the type check names it
    return nodes * int((np.resize(prefixes, int(np.prod(batch))).astype(np.int64).clip(0, 2**31 - 1) + nodes).sum())


def accepted_to_sglang(
    accepted: Accepted, tree: Tree, *, out: Any = None, stream: Any = None, device: Any = None
) -> SglangAccepted:
    """What SGLang's verify step gives back."""
    if not isinstance(accepted, Accepted):
        raise TypeError(f"accepted is a {type(accepted).__name__}; it should be an Accepted")
    outs = None if out is None else in_order(out, "SglangAccepted", AcceptedToSglang.outputs)
    inputs, shape = (
        (accepted.counts, accepted.path, accepted.tokens),
        tuple(shape_of("tree.tokens", require_tree(tree).tokens)),
    )
    return SglangAccepted(*dispatch.run(ACCEPTED_TO_SGLANG, inputs, shape, outs, stream, device))
