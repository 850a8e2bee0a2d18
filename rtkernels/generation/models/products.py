"""A layer's matrix products: by our `linear` for the shapes at which that beats cuBLAS, and else by torch.

The choice goes by shape and not by a timing, so that a seed gives the same tokens in every process.
"""

import functools

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.ops.layers.base import PIECE
from rtkernels.ops.layers.linear import MAX_WIDTH

_MOST_TOKENS, _MOST_CHAINED_TOKENS = 96, 128
"""Past these cuBLAS is as fast or faster. The second is for one that also gates, or that another of ours follows."""


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, then: Tensor | None = None
) -> Tensor:
    """As `rtkernels.linear`, for any shapes. `then` is the next weight. Nothing may write `weight` during a step."""
    if then is not None and not (_streams_well(then) and then.dtype == x.dtype):
        then = None
    most_tokens = _MOST_CHAINED_TOKENS if activation or then is not None else _MOST_TOKENS
    if x.numel() <= most_tokens * x.shape[-1] and _streams_well(weight):
        return rkt.linear(x.contiguous(), weight, bias, activation=activation, constant_weight=True, next_weight=then)
    result = torch.nn.functional.linear(x, weight, bias)
    return result if activation is None else rkt.gated_activation(result, activation=activation)


def _streams_well(weight: Tensor) -> bool:
    fits = weight.is_contiguous() and all(length % PIECE == 0 and length <= MAX_WIDTH for length in weight.shape)
    return fits and weight.data_ptr() % 16 == 0 and _is_hopper(weight.device)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0))
