"""torch's ways to run grouped-query attention. `q` is [B, N, H, D], and `sees` the tree's dense mask [B, N, N]."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

BLOCK = 128
"""FlexAttention's, in rows and in tokens."""


class Way(NamedTuple):
    name: str
    attend: Callable[[Any, Any], Any]
    """Takes keys and values [B, kv_heads, prefix + N, D] from `pad_to_blocks`. Only this is timed."""
    as_ours: Callable[[Any], Any]
    """Makes its result [B, N, H, D]."""


def pad_to_blocks(torch: Any, rows: Any) -> Any:
    return torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[2] % BLOCK)).contiguous()


def sdpa(torch: Any, q: Any, kv_heads: int, prefix: int, sees: Any | None) -> Iterator[Way]:
    """Each fused backend, with enable_gqa, and with a group's heads folded into the query axis as our kernels do."""
    attention = importlib.import_module("torch.nn.attention")
    batch, nodes, heads, width = q.shape
    by_head, context = q.transpose(1, 2).contiguous(), prefix + nodes

    def attend(backend: Any, queries: Any, mask: Any, keys: Any, values: Any) -> Any:
        keys, values = keys[:, :, :context], values[:, :, :context]
        with attention.sdpa_kernel(backend):
            grouped = queries.shape[1] != kv_heads
            return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=grouped)

    for form, queries in (("enable_gqa", by_head), ("folded", by_head.view(batch, kv_heads, -1, width))):
        mask, rows = None, queries.shape[2]
        if sees is not None:  # with aligned rows, or torch would pad a copy at each call
            mask = q.new_zeros((batch, 1, rows, context + -context % 16))[..., :context]
            mask[:, 0, :, prefix:].masked_fill_(~sees.repeat(1, rows // nodes, 1), -torch.inf)
        for backend in ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"):
            yield Way(
                f"{backend}, {form}",
                functools.partial(attend, getattr(attention.SDPBackend, backend), queries, mask),
                lambda o: o.reshape(batch, heads, nodes, width).transpose(1, 2),
            )


def flex(torch: Any, q: Any, kv_heads: int, prefix: int, sees: Any) -> Iterator[Way]:
    """Folded and padded to whole blocks, which spares it bounds checks; and for small trees, its decoding kernel."""
    module = importlib.import_module("torch.nn.attention.flex_attention")
    batch, nodes, heads, width = q.shape
    group, context = heads // kv_heads, prefix + nodes

    def compiled(queries: Any, rows_a_node: int, **options: Any) -> Any:
        def visible(b: Any, head: Any, row: Any, token: Any) -> Any:
            node, other = (row // rows_a_node).clamp(max=nodes - 1), (token - prefix).clamp(0, nodes - 1)
            return (token < prefix) | (sees[b, node, other] & (token < context))

        shape = (batch, None, queries.shape[2], context + -context % BLOCK)
        blocks = module.create_block_mask(visible, *shape, device=q.device, BLOCK_SIZE=BLOCK)
        torch.compiler.reset()  # after a few shapes it would stop compiling
        attend = torch.compile(module.flex_attention, dynamic=False)
        return functools.partial(attend, queries, block_mask=blocks, **options)

    folded = q.view(batch, nodes, kv_heads, group, width).transpose(1, 2).flatten(2, 3)
    yield Way(
        "folded",
        compiled(pad_to_blocks(torch, folded), group),
        lambda o: o[:, :, : nodes * group].unflatten(2, (nodes, group)).transpose(1, 2).flatten(2, 3),
    )
    if nodes < BLOCK:  # by default it would put all of a group's rows in one block, and spill or fail to compile
        attend = compiled(q.transpose(1, 2).contiguous(), 1, enable_gqa=True, kernel_options={"BLOCK_M": 64})
        yield Way("decoding", attend, lambda o: o.transpose(1, 2))
