"""tree_attention: grouped-query attention to the prefix, a node's ancestors and itself, over paged keys and values."""

from typing import Any

from rtkernels.dispatch.operation import Call, Operand, TensorMap, Variant
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.attention.base import CACHE, INPUT_FIELDS, ROWS, TOKENS, Attention, Kernels, byte_strides
from rtkernels.ops.attention.plan_attention import MAX_GROUPED_HEADS, AttentionPlan
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.ops.results import MAX_BUDGET, Tree
from rtkernels.reference import attention as reference

WIDTHS = (64, 128)

_MOST_TMA_TOKENS = 32  # a loader warp's share of a tile


def _kernels(kind: str, width: int) -> Kernels:
    tile, masks = 128 * width * 2, 2048
    portable, hopper = 3 * tile + 1024, 6 * (tile + masks) + 1024
    return Kernels(
        Variant("attention/gqa_portable.cuh", f"gqa_portable<{kind}, {width}, {portable}>", 256, portable),
        Variant("attention/sm90_gqa.cuh", f"sm90_gqa<{kind}, {width}, {hopper}>", 384, hopper, "sm_90a"),
        Variant(
            "attention/merge_splits.cuh", f"merge_splits<rtkernels::attention::Grouped, {kind}, {width}, 128, 2>", 128
        ),
        merge_blocks_a_cut=2,
    )


class TreeAttention(Attention):
    name = "tree_attention"
    inputs = {"q": ROWS, "k_cache": CACHE, "v_cache": CACHE, **TOKENS}
    cache_names = ("k_cache", "v_cache")
    inputs_struct = Struct("attention/gqa.cuh", "GqaInputs<rtkernels::bf16>", **INPUT_FIELDS, values=ARRAY)
    kernels = {(dtype, width): _kernels(kind, width) for dtype, kind in HALF_TYPES.items() for width in WIDTHS}
    cache_rank, least_tma_page = 4, 16
    exactly = staticmethod(reference.tree_attention)

    def check_widths(self, call: Call) -> int:
        q, keys = call.q, call.k_cache
        nodes, heads, width = call.split_batch(q, "N, H, D")
        if width not in WIDTHS or not 1 <= heads <= MAX_GROUPED_HEADS or not 1 <= nodes <= MAX_BUDGET + 1:
            raise ValueError(
                f"q has shape {list(q.shape)}; it should be [B, N, H, D], with 1 to {MAX_BUDGET + 1} nodes, "
                f"1 to {MAX_GROUPED_HEADS} heads, and a head size D of 64 or 128"
            )
        if len(keys.shape) != 4 or keys.shape[3] != width or not 1 <= keys.shape[0] < 2**31:
            raise ValueError(
                f"k_cache has shape {list(keys.shape)}; it should be [pages, page_size, kv_heads, {width}]"
            )
        if not keys.shape[2] or heads % keys.shape[2]:
            raise ValueError(f"k_cache has {keys.shape[2]} KV heads; that should divide the {heads} heads of q")
        call.v_cache.expect(keys.shape, "like k_cache")
        return width

    def page_map(self, cache: Operand) -> TensorMap:
        (pages, page_size, kv_heads, width), (page, token, head) = cache.shape, byte_strides(cache)
        box = (64, min(page_size, _MOST_TMA_TOKENS), 1, 1)
        return TensorMap(cache, (width, page_size, kv_heads, pages), (token, head, page), box)


OPERATION = TreeAttention()


def tree_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    prefix_lens: Any,
    tree: Tree,
    *,
    scale: float,
    return_lse: bool = False,
    plan: AttentionPlan | None = None,
    backend: str = "auto",
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Attention of `q` [B, N, H, D] over caches [pages, page_size, kv_heads, D], under the tree's mask.

    D is 64 or 128, and head h reads KV head h // (H / kv_heads). Node i is stored at token `prefix_lens[b] + i`.
    Returns `o`, shaped like `q`, or with `return_lse` the pair of it and the log-sum-exp [B, N, H]. Unused nodes, and
    requests with a negative prefix length, get zeros and -inf.
    """
    return OPERATION.run(
        q,
        (k_cache, v_cache),
        block_table,
        prefix_lens,
        tree,
        scale,
        return_lse,
        plan,
        backend,
        out,
        workspace,
        stream,
        device,
    )
