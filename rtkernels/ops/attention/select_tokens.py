"""select_tokens: the tokens that a sparse-attention indexer gives each node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    COUNT,
    FLOAT32,
    INDEX,
    Array,
    ArraySpec,
    Call,
    Operand,
    Operation,
    Shape,
    Step,
    Variant,
    integer,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.attention.pool_entries import MAX_RATE, check_rate
from rtkernels.ops.backends import check_backend, takes_hopper
from rtkernels.ops.kv.layouts import (
    BLOCK_TABLE,
    FP8,
    aligned,
    block_table_argument,
    check_cache,
    fp8_values,
    gpu_dtype,
    view,
)
from rtkernels.ops.kv.paging import check_pages, check_table_shape
from rtkernels.ops.results import MAX_BUDGET, TREE_FIELDS, Tree, require_tree
from rtkernels.reference import sparse as reference
from rtkernels.reference.kv import KEY_WIDTH, page_size_of
from rtkernels.runtime.device import Device

MAX_HEADS, MAX_K, MAX_TOKENS = 64, 1 << 16, 1 << 30

_FILE, _HOPPER_FILE, _TILE, _WARPS = "attention/select_tokens.cuh", "attention/sm90_index_scores.cuh", 64, 8
_ROOM, _FP8_NODES = 132 << 10, 16
_STORED = {"bfloat16": "rtkernels::bf16", "uint8": "rtkernels::fp8"}
_SCORES = {
    dtype: Variant(_FILE, f"index_scores<{name}, {21 << 10}>", 32 * _WARPS, 21 << 10) for dtype, name in _STORED.items()
}
HOPPER_SCORES = {
    dtype: Variant(
        _HOPPER_FILE, f"sm90_index_scores<{_STORED[dtype]}, {groups}, {_ROOM}>", 128 * groups, _ROOM, "sm_90a"
    )
    for dtype, groups in (("bfloat16", 3), ("uint8", 4))
}
_TAKE = Variant(_FILE, f"take_best<1024, {90 << 10}>", 1024, 90 << 10)
_SELECTION = Struct(
    _FILE,
    "Selection",
    **dict.fromkeys(("q", "weights", "cache"), ARRAY),
    table=BLOCK_TABLE,
    **dict.fromkeys(("prefix_lens", "sizes"), INDICES),
    **dict.fromkeys(("mask", "keys", "slots", "lasts"), ARRAY),
    **dict.fromkeys(("nodes", "heads", "pages", "k", "page_stride", "node_bits", "rate_bits"), "int32"),
)


class Options(NamedTuple):
    nodes: int
    k: int
    page_stride: int | None
    rate: int
    backend: str


class SelectTokens(Operation):
    name = "select_tokens"
    inputs = {
        "q": optional(ArraySpec(("bfloat16", "float32"), alignment=16)),
        "weights": optional(FLOAT32),
        "cache": ArraySpec((*_SCORES, "float16", "float32", FP8), batched=False, alignment=4),
        "block_table": INDEX,
        "prefix_lens": COUNT,
        "tree.mask": optional(TREE_FIELDS["mask"]),
        "tree.sizes": COUNT,
    }
    outputs = dict.fromkeys(("slots", "lasts"), ArraySpec(("int32",)))
    options = Options
    variants = (*_SCORES.values(), *HOPPER_SCORES.values(), _TAKE)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        cache, nodes = call.cache, options.nodes
        if call.q is None:
            call.split_batch(call.block_table, "max_pages")
        else:
            _check_indexer(call)
        page_size = 1 << _page_bits(call)
        if check_table_shape(call, call.block_table) * page_size > MAX_TOKENS:
            raise ValueError(f"block_table has room for more than {MAX_TOKENS:,} tokens")
        if not page_size <= (stride := options.page_stride or page_size) <= 2**31 // max(cache.shape[0], 1):
            raise ValueError(f"page_stride is {stride}; it should be at least the page size, and keep slots in int32")
        if call.mask is not None:
            call.mask.expect((*call.batch_shape, nodes, -(-nodes // 32)), "a row for each node")
        call.expect_per_request(call.prefix_lens, call.sizes)
        return [(*call.batch_shape, nodes, options.k), (*call.batch_shape, nodes)]

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        nodes, page_bits = options.nodes, _page_bits(call)
        tiles = max(-(-(call.block_table.shape[-1] << page_bits) // _TILE), 1)
        on_hopper = takes_hopper(options.backend, device)
        block_nodes = _FP8_NODES if on_hopper and call.cache.layout.dtype == np.uint8 else _WARPS
        node_bits = (min(nodes, block_nodes) - 1).bit_length()
        selection = _SELECTION(
            **{name: getattr(call, name) for name in ("q", "weights", "prefix_lens", "sizes", "mask")},
            **call.outputs,
            cache=call.q and _key_bytes(call),
            table=block_table_argument(call, page_bits),
            keys=call.q and call.scratch((call.batch, nodes, tiles * _TILE), "uint32"),
            nodes=nodes,
            heads=call.q.shape[-2] if call.q else 0,
            pages=call.cache.shape[0],
            k=options.k,
            page_stride=options.page_stride or 1 << page_bits,
            node_bits=node_bits,
            rate_bits=options.rate.bit_length() - 1,
        )
        take = Step(_TAKE, (nodes, call.batch), [selection])
        if call.q is None:
            return [take]
        gpu_dtype(call.q)
        groups, variants = -(-nodes >> node_bits), HOPPER_SCORES if on_hopper else _SCORES
        splits = min(tiles, max(device.sm_count // max(groups * call.batch, 1), 1))
        return [Step(variants[gpu_dtype(call.cache)], (splits, groups, call.batch), [selection]), take]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        _, _, cache, block_table, prefix_lens, mask, sizes = arrays
        ends = (prefix_lens + sizes) // options.rate if mask is None else prefix_lens // options.rate + sizes
        page_size = page_size_of(cache.shape, "index_fp8" if cache.dtype == np.uint8 else "rows")
        check_pages(block_table, np.where(prefix_lens < 0, 0, ends), len(cache), page_size)

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        q, weights, cache, block_table, prefix_lens, mask, sizes = arrays
        return reference.select_tokens(q, weights, cache, block_table, prefix_lens, mask, sizes, *options[:4])


def _check_indexer(call: Call) -> None:
    q, cache = call.q, call.cache
    nodes, heads, width = call.split_batch(q, f"N, H, {KEY_WIDTH}")
    if width != KEY_WIDTH or not 1 <= heads <= MAX_HEADS or not 1 <= nodes <= MAX_BUDGET + 1:
        raise ValueError(
            f"q has shape {list(q.shape)}; it should be [B, N, H, {KEY_WIDTH}], with 1 to {MAX_BUDGET + 1} nodes "
            f"and 1 to {MAX_HEADS} heads"
        )
    call.weights.expect(q.shape[:-1], "one for each head of q")
    if (dtype := cache.layout.dtype.name) in ("float16", FP8):
        raise TypeError(f"cache is {dtype}; index keys should be bfloat16, or for fp8 uint8 pages with their scales")
    if cache.layout.dtype != np.uint8 and cache.shape[2:] != (KEY_WIDTH,):
        raise ValueError(f"cache has shape {list(cache.shape)}; it should be [pages, page_size, {KEY_WIDTH}]")


def _key_bytes(call: Call) -> Operand:
    rows = fp8_values(call.cache) if gpu_dtype(call.cache) == "uint8" else aligned(call.cache, 16)
    rows.expect_dense_rows()
    strides = [stride * rows.layout.dtype.itemsize for stride in rows.layout.strides[:2]]
    return aligned(view(rows, rows.shape, (*strides, 1), "uint8"), rows.spec.alignment)


def _page_bits(call: Call) -> int:
    return check_cache(call.cache, "index_fp8" if call.cache.layout.dtype == np.uint8 else "rows")


OPERATION = SelectTokens()


def select_tokens(
    q: Any,
    weights: Any,
    cache: Any,
    block_table: Any,
    prefix_lens: Any,
    tree: Tree | int | None,
    k: int,
    *,
    rate: int = 1,
    page_stride: int | None = None,
    backend: str = "auto",
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Any, Any]:
    """For each node, the `k` best of the prefix, its ancestors and itself. With no `tree`, the nodes are a chain.

    A token's score is the sum over heads of `weights * relu(q . key)`, and ties go to the earlier token. `q` is
    bfloat16 [B, N, H, 128], or on the CPU float32, with up to 64 heads, and `weights` float32 [B, N, H]. `cache` is as
    `store_index_k` writes it, nodes included. Give `q` the keys' RoPE and transform first, but not their norm. A
    head's NaN counts as 0, and a node needn't choose itself.

    With an fp8 cache, each head of `q` is rounded to e4m3 too, as DeepSeek-V3.2 does. Its scale is the least power of
    two that is at least max(amax, 1e-4) / 448. Hopper sums those products to about 14 bits, so it may break near ties
    otherwise than the other backends.

    Returns the tokens' slots, int32 [B, N, k], in the order of the text and then -1, and each node's count less one,
    [B, N]. As a block table of one-token pages and its `prefix_lens`, they make each node a request with only a root.
    A slot is `page * page_stride + offset`, where `page_stride` is the page size unless given. An unused node, or one
    with a negative prefix length, has none. A node's result depends only on its own text. The scratch is 4 bytes for
    each node and each token that the table has room for. `backend` is as for `tree_attention`.

    With a `rate`, the cache and its table hold an entry for each group of so many tokens, as `pool_entries` places
    them, and a node chooses among its text's whole groups. `prefix_lens` still counts tokens. With None for `q` and
    `weights`, a node takes its first `k`, the cache's rows may have any width, and a chain is given by its length.
    """
    if (q is None) != (weights is None) or (q is None and tree is None):
        raise ValueError("q and weights should both be arrays, or both be None beside a tree or a chain's length")
    nodes = None if q is None else (shape_of("q", q) or (0,) * 3)[-3:][0]
    if tree is None:
        mask, sizes = None, nodes
    elif isinstance(tree, (int, np.integer)):
        mask, sizes = None, integer("tree", tree, 1, MAX_BUDGET + 1)
        if nodes not in (None, sizes):
            raise ValueError(f"tree is a chain of {sizes}, but q has {nodes} nodes")
    else:
        mask, sizes = require_tree(tree).mask, tree.sizes
    if nodes is None:
        nodes = int(sizes or 0) if mask is None else shape_of("tree.mask", mask)[-2:][0]
    stride = None if page_stride is None else integer("page_stride", page_stride, 1, 2**31 - 1)
    check_rate("rate", rate := integer("rate", rate, 1, MAX_RATE))
    inputs = (q, weights, cache, block_table, prefix_lens, mask, sizes)
    options = Options(nodes, integer("k", k, 1, MAX_K), stride, rate, check_backend(backend))
    slots, lasts = run(OPERATION, inputs, options, out, stream, device, workspace)
    return slots, lasts
