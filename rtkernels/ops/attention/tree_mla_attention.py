"""tree_mla_attention: every node attends to the prefix, its ancestors and itself, over a paged latent cache."""

from typing import Any

from rtkernels.dispatch.operation import Call, Operand, TensorMap, Variant
from rtkernels.dispatch.structs import Struct
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.attention.base import CACHE, INPUT_FIELDS, ROWS, TOKENS, Attention, Kernels, byte_strides
from rtkernels.ops.attention.plan_attention import MAX_LATENT_HEADS, AttentionPlan
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.ops.results import MAX_BUDGET, Tree
from rtkernels.reference import attention as reference

KEY_WIDTH, VALUE_WIDTH = 576, 512


def _kernels(kind: str) -> Kernels:
    portable, hopper = 97 << 10, 207 << 10
    return Kernels(
        Variant("attention/mla_portable.cuh", f"mla_portable<{kind}, {portable}>", 256, portable),
        Variant("attention/sm90_mla.cuh", f"sm90_mla<{kind}, {hopper}>", 512, hopper, "sm_90a"),
        Variant(
            "attention/merge_splits.cuh",
            f"merge_splits<rtkernels::attention::Latent, {kind}, {VALUE_WIDTH}, 128, 4>",
            128,
        ),
        merge_blocks_a_cut=4,
    )


class TreeMlaAttention(Attention):
    name = "tree_mla_attention"
    inputs = {"q": ROWS, "cache": CACHE, **TOKENS}
    cache_names = ("cache",)
    inputs_struct = Struct("attention/tiles.cuh", "Inputs<Latent, rtkernels::bf16>", **INPUT_FIELDS)
    kernels = {(dtype, VALUE_WIDTH): _kernels(kind) for dtype, kind in HALF_TYPES.items()}
    cache_rank, least_tma_page = 3, 8
    exactly = staticmethod(reference.tree_mla_attention)

    def check_widths(self, call: Call) -> int:
        q, cache = call.q, call.cache
        nodes, heads, width = call.split_batch(q, f"N, H, {KEY_WIDTH}")
        if width != KEY_WIDTH or not 1 <= heads <= MAX_LATENT_HEADS or not 1 <= nodes <= MAX_BUDGET + 1:
            raise ValueError(
                f"q has shape {list(q.shape)}; it should be [B, N, H, {KEY_WIDTH}], with 1 to {MAX_BUDGET + 1} nodes "
                f"and 1 to {MAX_LATENT_HEADS} heads"
            )
        if len(cache.shape) != 3 or cache.shape[2] != KEY_WIDTH or not 1 <= cache.shape[0] < 2**31:
            raise ValueError(f"cache has shape {list(cache.shape)}; it should be [pages, page_size, {KEY_WIDTH}]")
        return VALUE_WIDTH

    def page_map(self, cache: Operand) -> TensorMap:
        (pages, page_size, _), (page, token), chunks = cache.shape, byte_strides(cache), KEY_WIDTH // 64
        return TensorMap(cache, (64, page_size, chunks, pages), (token, 128, page), (64, 8, chunks, 1))


OPERATION = TreeMlaAttention()


def tree_mla_attention(
    q: Any,
    cache: Any,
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
    """Absorbed MLA attention of `q` [B, N, H, 576] over `cache` [pages, page_size, 576], under the tree's mask.

    Node i is stored at token `prefix_lens[b] + i`. Returns `o` [B, N, H, 512], or with `return_lse` the pair of it and
    the log-sum-exp [B, N, H]. Unused nodes, and requests with a negative prefix length, get zeros and -inf.
    """
    return OPERATION.run(
        q, (cache,), block_table, prefix_lens, tree, scale, return_lse, plan, backend, out, workspace, stream, device
    )
