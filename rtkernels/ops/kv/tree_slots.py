"""tree_slots: where a tree's nodes stand in the sequence, and where they lie in the paged cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from rtkernels.dispatch.run import run
from rtkernels.ops.kv.layouts import block_table_argument
from rtkernels.ops.kv.paging import MAX_PAGE_SIZE, check_page_size, check_table_shape
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH, Tree, require_tree
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_VARIANT = Variant("kv/tree_slots.cuh", "tree_slots<128>", 128)


class Options(NamedTuple):
    page_bits: int


class TreeSlots(Operation):
    name = "tree_slots"
    inputs = {"tree.depths": INDEX, "tree.sizes": COUNT, "block_table": INDEX, "prefix_lens": COUNT}
    outputs = {"positions": INDEX, "slots": INDEX}
    options = Options
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        check_node_count(call)
        check_table_shape(call, call.block_table)
        call.expect_per_request(call.sizes, call.prefix_lens)
        return [call.depths.shape] * 2

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        nodes = call.depths.shape[-1]
        arrays = (call.depths, call.sizes, call.prefix_lens, block_table_argument(call, options.page_bits))
        return [Step(_VARIANT, (-(-nodes // _VARIANT.threads), call.batch), (*arrays, *call.outputs.values(), nodes))]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        check_depths_and_sizes(*arrays[:2])

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        depths, sizes, block_table, prefix_lens = arrays
        return reference.tree_slots(depths, sizes, block_table, prefix_lens, 1 << options.page_bits)


def check_node_count(call: Call) -> int:
    """Takes the call's batch from its tree.depths, and returns N."""
    (nodes,) = call.split_batch(call.depths, "N")
    if not 1 <= nodes <= MAX_BUDGET + 1:
        raise ValueError(f"tree.depths has N = {nodes} nodes; N should be from 1 to {MAX_BUDGET + 1}")
    return nodes


def check_depths_and_sizes(depths: Array, sizes: Array) -> None:
    nodes = depths.shape[-1]
    refuse_where("tree.depths", depths, (depths < 0) | (depths > MAX_DEPTH), f"it should be from 0 to {MAX_DEPTH}")
    refuse_where("tree.sizes", sizes, (sizes < 0) | (sizes > nodes), f"it should be from 0 to N = {nodes}")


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
    """`(positions, slots)`, both int32 [B, N]: node i stands at `prefix_lens[b] + depths[i]`, and is stored as token
    `prefix_lens[b] + i`. `block_table` [B, max_pages] and `prefix_lens` [B] are int32 or int64.

    Unused nodes and tokens with no page get slot -1; `trim_tree` keeps the latter from being accepted. A negative
    length marks a padding request: slots -1, positions 0.
    """
    require_tree(tree)
    page_bits = check_page_size("page_size", integer("page_size", page_size, 1, MAX_PAGE_SIZE))
    inputs = (tree.depths, tree.sizes, block_table, prefix_lens)
    positions, slots = run(OPERATION, inputs, Options(page_bits), out, stream, device)
    return positions, slots
