"""FlashInfer's two kernels that take a tree's mask. Each function gives a call that takes the two paged caches.

All arguments are torch tensors, laid out as `tree_attention` takes them. The call writes into `o`.
"""

import importlib
from collections.abc import Callable
from typing import Any

Attend = Callable[[Any, Any], object]

_WORKSPACE_BYTES = 512 << 20


def xqa(torch: Any, q: Any, o: Any, table: Any, prefix: int, mask: Any, page_size: int, kv_heads: int) -> Attend:
    """It reads `Tree.mask` as it is. With an fp8 cache on Hopper it rounds the queries and the weights to fp8 too."""
    run = importlib.import_module("flashinfer.xqa").xqa
    batch, nodes = q.shape[:2]
    lengths = torch.full((batch, 1), prefix + nodes, dtype=torch.int32, device=q.device).view(torch.uint32)
    workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    semaphores = torch.zeros(1 << 20, dtype=torch.int32, device=q.device).view(torch.uint32)
    arguments = (table, lengths, o[:, None], workspace, semaphores, kv_heads, page_size)
    keywords = {"enable_pdl": False, "q_seq_len": nodes, "mask": mask.view(torch.uint16)}
    return lambda keys, values: run(q[:, None], keys, values, *arguments, **keywords)


def fa2(torch: Any, q: Any, o: Any, table: Any, prefix: int, sees: Any, page_size: int, kv_heads: int) -> Attend:
    """Its prefill kernel with a custom mask, planned beforehand. `sees` is the tree's dense mask [B, N, N]."""
    wrapper_type = importlib.import_module("flashinfer.prefill").BatchPrefillWithPagedKVCacheWrapper
    (batch, nodes, heads, width), pages = q.shape, table.shape[1]
    wrapper = wrapper_type(torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=q.device), "NHD", backend="fa2")
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    last_page = torch.full_like(starts[1:], prefix + nodes - (pages - 1) * page_size)
    mask = torch.cat([sees.new_ones((batch, nodes, prefix)), sees], -1).flatten()
    paging = (starts * nodes, starts * pages, table.flatten(), last_page)
    wrapper.plan(*paging, heads, kv_heads, width, page_size, custom_mask=mask, q_data_type=q.dtype)
    return lambda keys, values: wrapper.run(q.flatten(0, 1), (keys, values), out=o.flatten(0, 1), enable_pdl=False)
