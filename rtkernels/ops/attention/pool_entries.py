"""pool_entries: DeepSeek-V4's compression of each group of tokens into one entry, along each branch of a tree."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    COUNT,
    INDEX,
    Array,
    ArraySpec,
    Call,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    integer,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.kv.layouts import BLOCK_TABLE, HALF_TYPES, block_table_argument, check_cache, gpu_dtype
from rtkernels.ops.kv.paging import MAX_PAGE_SIZE, check_page_size, check_pages, check_table_shape
from rtkernels.ops.kv.store import check_flag
from rtkernels.ops.layers.base import PIECE, VALUES
from rtkernels.ops.results import MAX_BUDGET, TREE_FIELDS, Accepted, Tree
from rtkernels.reference import sparse as reference
from rtkernels.runtime.device import Device

MAX_RATE, MAX_SIZE = 128, 512

_FILE, _THREADS = "attention/pool_entries.cuh", 256
_VARIANTS = {
    dtype: Variant(_FILE, f"pool_entries<{name}, {_THREADS}, {4 << 10}>", _THREADS, 4 << 10, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
}
_POOLING = Struct(
    _FILE,
    "Pooling<rtkernels::bf16>",
    **dict.fromkeys(("values", "gates", "bias"), ARRAY),
    **dict.fromkeys(("table", "entry_table"), BLOCK_TABLE),
    **dict.fromkeys(("prefix_lens", "sizes"), INDICES),
    **dict.fromkeys(("mask", "entries", "positions", "slots"), ARRAY),
    **dict.fromkeys(("pages", "size", "rate_bits", "overlap"), "int32"),
)


class Options(NamedTuple):
    nodes: int
    entry_page_bits: int
    overlap: bool


def check_rate(name: str, rate: int) -> int:
    """Returns its base-2 logarithm."""
    if rate & (rate - 1) or not 1 <= rate <= MAX_RATE:
        raise ValueError(f"{name} is {rate}; it should be a power of 2 up to {MAX_RATE}")
    return rate.bit_length() - 1


class PoolEntries(Operation):
    name = "pool_entries"
    inputs = {
        "values": VALUES,
        "gates": VALUES,
        "bias": ArraySpec(("float32",), batched=False, alignment=8),
        "block_table": INDEX,
        "prefix_lens": COUNT,
        "tree.mask": optional(TREE_FIELDS["mask"]),
        "tree.sizes": COUNT,
        "entry_table": INDEX,
    }
    outputs = {"entries": VALUES._replace(batched=True), **dict.fromkeys(("positions", "slots"), ArraySpec(("int32",)))}
    options = Options
    variants = tuple(_VARIANTS.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        values, halves, nodes = call.values, 1 + options.overlap, options.nodes
        call.split_batch(call.block_table, "max_pages")
        check_cache(values, "rows")
        if len(values.shape) != 3 or values.shape[2] % (PIECE * halves) or not 0 < values.shape[2] <= MAX_SIZE * halves:
            raise ValueError(
                f"values has shape {list(values.shape)}; it should be [pages, page_size, width], with a width that is "
                f"a multiple of {PIECE * halves} up to {MAX_SIZE * halves}"
            )
        call.gates.expect(values.shape, "like values")
        call.gates.expect_dtype_of(values)
        check_rate("the length of bias", math.prod(call.bias.shape[:1]))
        call.bias.expect((*call.bias.shape[:1], values.shape[2]), "a row for each token of a group")
        check_table_shape(call, call.block_table), check_table_shape(call, call.entry_table)
        if call.mask is not None:
            call.mask.expect((*call.batch_shape, nodes, -(-nodes // 32)), "a row for each node")
        call.expect_per_request(call.prefix_lens, call.sizes)
        return [(*call.batch_shape, nodes, values.shape[2] // halves), *[(*call.batch_shape, nodes)] * 2]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.values.layout.dtype_name if name == "entries" else "int32"

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        variant, entry_table = _VARIANTS[gpu_dtype(call.values)], call.entry_table
        for rows in (call.values, call.gates, call.bias):
            rows.expect_dense_rows()
        pooling = _POOLING(
            **{name: getattr(call, name) for name in ("values", "gates", "bias", "prefix_lens", "sizes", "mask")},
            **call.outputs,
            table=block_table_argument(call, check_cache(call.values, "rows")),
            entry_table=BLOCK_TABLE(
                pages=entry_table, max_pages=entry_table.shape[-1], page_bits=options.entry_page_bits
            ),
            pages=call.values.shape[0],
            size=call.outputs["entries"].shape[-1],
            rate_bits=call.bias.shape[0].bit_length() - 1,
            overlap=options.overlap,
        )
        return [Step(variant, (options.nodes, call.batch), [pooling])]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        values, _, bias, block_table, prefix_lens, _, sizes, _ = arrays
        starts = np.maximum(prefix_lens + 1 - (len(bias) << options.overlap), 0)
        check_pages(
            block_table, np.where(prefix_lens < 0, 0, prefix_lens + sizes), len(values), values.shape[1], starts
        )

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        values, gates, bias, block_table, prefix_lens, mask, sizes, entry_table = arrays
        text = (block_table, prefix_lens, mask, sizes, options.nodes)
        return reference.pool_entries(
            values, gates, bias, *text, entry_table, 1 << options.entry_page_bits, options.overlap
        )


OPERATION = PoolEntries()


def pool_entries(
    values: Any,
    gates: Any,
    bias: Any,
    block_table: Any,
    prefix_lens: Any,
    tree: Tree | Accepted | int,
    entry_table: Any,
    entry_page_size: int,
    *,
    overlap: bool = False,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Any, Any, Any]:
    """For each node that ends a group of R tokens, their `values`, weighted by the softmax of `gates + bias`.

    `values` and `gates` are caches [pages, page_size, D], nodes included, and need hold only what is pooled. Both
    are bfloat16, float16, or on the CPU float32. `bias` is float32 [R, D], where R is a power of 2 up to 128, and D is
    up to 512. With `overlap`, all three are 2 D wide, and an entry pools 2 R tokens: the first halves of the group
    before, and the second halves of its own.

    Returns the entries [B, N, D], their groups' first positions, and their slots, for `store_shared_kv` or
    `store_index_k`. `entry_table` [B, max_pages] is those caches' block table, and `entry_page_size` their page size.
    A node that ends no group, or has no page, gets the slot -1.

    Node i's entry is number `prefix_lens // R + i`. To commit, call `compact_kv` on `values` and `gates`, and then this
    again with the `Accepted` as the `tree`. That gives the same bits, now in consecutive places. So does a number of
    tokens, for a prefill in chunks of up to 2,049.
    """
    if isinstance(tree, Tree):
        mask, sizes, nodes = tree.mask, tree.sizes, shape_of("tree.mask", tree.mask)[-2:][0]
    elif isinstance(tree, Accepted):
        mask, sizes, nodes = None, tree.counts, shape_of("accepted.path", tree.path)[-1]
    else:
        mask, sizes, nodes = None, *[integer("tree, unless a Tree or an Accepted,", tree, 1, MAX_BUDGET + 1)] * 2
    page_bits = check_page_size("entry_page_size", integer("entry_page_size", entry_page_size, 1, MAX_PAGE_SIZE))
    inputs = (values, gates, bias, block_table, prefix_lens, mask, sizes, entry_table)
    options = Options(nodes, page_bits, check_flag("overlap", overlap))
    entries, positions, slots = run(OPERATION, inputs, options, out, stream, device)
    return entries, positions, slots
