"""NaNs that show, if at all, far from where they were made."""

import torch

import rtkernels.torch as rkt
from examples.bugs.in_torch.graphs import captured
from examples.bugs.in_torch.kernels import rms_norm


def half_overflow(fixed: bool) -> None:
    """Attention scores overflow float16."""
    q = torch.full((4, 128), 30.0, device="cuda", dtype=torch.bfloat16 if fixed else torch.float16)
    (q @ q.T).softmax(-1).sum().item()


def fully_masked_row(fixed: bool) -> None:
    """In one replay a padding request has nothing to attend to."""
    scores, lengths = torch.randn(4, 32, device="cuda"), torch.full((4, 1), 9, device="cuda")
    columns = torch.arange(32, device="cuda")
    graph, _ = captured(lambda: scores.masked_fill(columns >= lengths, -torch.inf).softmax(-1) * 2)
    graph.replay()
    lengths[3] = 1 if fixed else 0
    graph.replay()
    torch.cuda.synchronize()


def mask_by_multiplying(fixed: bool) -> None:
    """A mask is made as 0 x -inf."""
    hidden = torch.ones(8, 8, device="cuda").triu(1)
    (hidden * (-1e9 if fixed else -torch.inf)).softmax(-1).sum().item()


def norm_without_epsilon(fixed: bool) -> None:
    """A Triton kernel divides a padding row's zeros by zero."""
    x = torch.ones(4, 128, device="cuda")
    x[2] = 0
    rms_norm[(len(x),)](x, out := torch.empty_like(x), 1e-6 if fixed else 0.0)
    (out @ out.T).sum().item()


def nan_logits(fixed: bool) -> None:
    """A banned token's logit is set to NaN, which the sampler passes over in silence."""
    logits = torch.randn(4, 1000, device="cuda")
    logits[:, 7] = -torch.inf if fixed else torch.nan
    rkt.sample_tokens(logits).tolist()


BUGS = (half_overflow, fully_masked_row, mask_by_multiplying, norm_without_epsilon, nan_logits)
