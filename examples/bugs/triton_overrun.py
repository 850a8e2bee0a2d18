"""A Triton kernel with no mask overruns its tensor into the next, in a program that also captures a graph.

Find it with: rtkernels sanitize -- python -m examples.bugs.triton_overrun
"""

import torch
import triton
import triton.language as tl

from examples.bugs import fix_wanted


@triton.jit  # type: ignore[untyped-decorator]
def fill(out: tl.tensor, count: int, BLOCK: tl.constexpr, FIXED: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < count if FIXED else None)  # BUG: the last block's spare threads write too


if __name__ == "__main__":
    ones, neighbour = torch.zeros(384, device="cuda"), torch.zeros(128, device="cuda")
    total = ones.sum()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total = ones.sum() + neighbour.sum()
    fill[(2,)](ones, len(ones), 256, fix_wanted(__doc__))
    graph.replay()
    print("the sum should be 384, and is", int(total))
