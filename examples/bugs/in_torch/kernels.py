"""The Triton kernels of these programs. Each block takes a row of 128."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def store_keys(keys: tl.tensor, slots: tl.tensor, cache: tl.tensor) -> None:
    row, columns = tl.program_id(0), tl.arange(0, 128)
    tl.store(cache + tl.load(slots + row) * 128 + columns, tl.load(keys + row * 128 + columns))


@triton.jit  # type: ignore[untyped-decorator]
def rms_norm(x: tl.tensor, out: tl.tensor, eps: float) -> None:
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    row = tl.load(x + at)
    tl.store(out + at, row / tl.sqrt(tl.sum(row * row) / 128 + eps))
