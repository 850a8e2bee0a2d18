"""tree_slots: where a tree's nodes stand in the sequence, and where they lie in the paged cache."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch import run as dispatch
from rtkernels.dispatch.operation import (
    COUNT,
    INDEX,
    Array,
    Call,
    Operation,
    Shape,
    Step,
    Variant,
    integer,
    refuse_where,
)
from rtkernels.ops.kv.layouts import block_table_argument
from rtkernels.ops.kv.paging import MAX_PAGE_SIZE, check_page_size, check_table_shape
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH, Tree, require_tree
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_VARIANT = Variant("kv/tree_slots.cuh", "tree_slots<128>", 128)


class TreeSlots(Operation):
    name = "tree_slots"
    inputs = {"tree.depths": INDEX, "tree.sizes": COUNT, "block_table": INDEX, "prefix_lens": COUNT}
    outputs = {"positions": INDEX, "slots": INDEX}
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, page_bits: int) -> Sequence[Shape]:
        (nodes,) = call.split_batch(call.depths, "N")
        if not 1 <= nodes <= MAX_BUDGET + 1:
            raise ValueError(f"tree.depths has N = {nodes} nodes; N should be from 1 to {MAX_BUDGET + 1}")
        check_table_shape(call, call.block_table)
        call.expect_per_request(call.sizes, call.prefix_lens)
        return [call.depths.shape] * 2

    def steps(self, call: Call, page_bits: int, device: Device) -> Sequence[Step]:
        nodes = call.depths.shape[-1]
        arrays = (call.depths, call.sizes, call.prefix_lens, block_table_argument(call, page_bits), *call.outputs)
        return [Step(_VARIANT, (-(-nodes // _VARIANT.threads), call.batch), (*arrays, nodes))]

    def check_values(self, arrays: Sequence[Array], page_bits: int) -> None:
        depths, sizes, _, _ = arrays
        nodes = depths.shape[-1]
        refuse_where("tree.depths", depths, (depths < 0) | (depths > MAX_DEPTH), f"it should be from 0 to {MAX_DEPTH}")
        refuse_where("tree.sizes", sizes, (sizes < 0) | (sizes > nodes), f"it should be from 0 to N = {nodes}")

    def reference(self, arrays: Sequence[Array], page_bits: int) -> Sequence[Array]:
        depths, sizes, block_table, prefix_lens = arrays
        return reference.tree_slots(depths, sizes, block_table, prefix_lens, 1 << page_bits)


OPERATION = TreeSlots()


def tree_slots(
    tree: Tree,
    block_table: Any,
    prefix_lens: Any,
    page_size: int,
    *,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Any, Any]:
    """`(positions, slots)`, both [B, N]: node i stands at `prefix_lens[b] + depths[i]`, and is stored as token
    `prefix_lens[b] + i`.

    Unused nodes and tokens with no page get slot -1. A negative length marks a padding request: slots -1, positions 0.
    """
    require_tree(tree)
    if out is not None and (not isinstance(out, tuple | list) or len(out) != 2):
        raise TypeError(f"out is a {type(out).__name__}; it should be a tuple of two arrays, positions and slots")
    page_bits = check_page_size("page_size", integer("page_size", page_size, 1, MAX_PAGE_SIZE))
    inputs = (tree.depths, tree.sizes, block_table, prefix_lens)
    positions, slots = dispatch.run(OPERATION, inputs, page_bits, None if out is None else tuple(out), stream, device)
    return positions, slots
