"""Checks that the operations on a paged cache share."""

import numpy as np

from rtkernels.dispatch.operation import Array, Call, Operand, refuse_where

MAX_PAGE_SIZE = 256


def check_page_size(name: str, page_size: int) -> int:
    """Returns its base-2 logarithm."""
    page_size = int(page_size)  # if it is symbolic
    if not 1 <= page_size <= MAX_PAGE_SIZE or page_size & (page_size - 1):
        raise ValueError(f"{name} is {page_size}; it should be a power of two from 1 to {MAX_PAGE_SIZE}")
    return page_size.bit_length() - 1


def check_table_shape(call: Call, block_table: Operand) -> int:
    """Returns max_pages."""
    if len(block_table.shape) != len(call.batch_shape) + 1 or block_table.shape[:-1] != call.batch_shape:
        wanted = ", ".join([*map(str, call.batch_shape), "max_pages"])
        raise ValueError(f"block_table has shape {list(block_table.shape)}; it should be [{wanted}]")
    return block_table.shape[-1]


def check_pages(block_table: Array, tokens: Array, pages: int, page_size: int, starts: Array | None = None) -> None:
    """On the host: each request's tokens from `starts` up to `tokens` should lie in its table, on the cache's pages."""
    tokens = np.broadcast_to(tokens.reshape(tokens.shape if block_table.ndim > 1 else ()), block_table.shape[:-1])
    room = block_table.shape[-1] * page_size
    if (tokens > room).any():
        raise ValueError(
            f"request {np.argmax(tokens > room)} needs {tokens[tokens > room].flat[0]} tokens, but block_table has "
            f"room for {room}; give it more pages"
        )
    used = np.arange(block_table.shape[-1]) * page_size < tokens[..., None]
    if starts is not None:
        used &= np.arange(block_table.shape[-1]) >= starts.reshape(*starts.shape[: tokens.ndim], 1) // page_size
    outside = used & ((block_table < 0) | (block_table >= pages))
    refuse_where("block_table", block_table, outside, f"it is in use, so it should be one of the cache's {pages} pages")
