"""block_attention: grouped-query attention of a block of consecutive tokens to their prefix and to each other."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.attention.grouped import KEYS_AND_VALUES, SINKS, GroupedAttention, reference_keywords
from rtkernels.ops.attention.options import Options, check_options
from rtkernels.reference import attention as reference


class BlockAttention(GroupedAttention):
    name = "block_attention"
    inputs = {**KEYS_AND_VALUES, "sinks": SINKS}

    def attend_on_cpu(self, arrays: Sequence[Any], options: Options, precision: type) -> tuple[Array, Array]:
        *paged, sinks = arrays
        return reference.block_attention(*paged, causal=options.causal, **reference_keywords(options, sinks, precision))


OPERATION = BlockAttention()


def block_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    prefix_lens: Any,
    *,
    scale: float,
    causal: bool = False,
    window: int | None = None,
    chunked: bool = False,
    sinks: Any = None,
    soft_cap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    return_lse: bool = False,
    exact: bool = False,
    split: bool = True,
    backend: str = "auto",
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Attention of `q` [B, N, H, D], whose keys and values are tokens `prefix_lens[b]` to `prefix_lens[b] + N - 1`.

    Each query sees the prefix and the whole block, or with `causal` only itself and what precedes it. With `window` it
    sees only the tokens fewer than that many positions away, on either side. N is at most 2,049. The caches, types,
    other arguments and results are as for `tree_attention`, whose bits it gives with `exact` and `causal`.

    Without `exact`, `split=False` keeps each sum in one block, so that a request's bits depend on no other request.
    They aren't those of decoding, and a long prefix is slow, but for a batch of prompts it is far faster than `exact`.
    """
    flags = (exact, window, soft_cap, causal, chunked, split)
    options = check_options(scale, backend, return_lse, k_scale, v_scale, *flags)
    inputs = (q, k_cache, v_cache, block_table, prefix_lens, sinks)
    return OPERATION.run(inputs, options, out, workspace, stream, device)
