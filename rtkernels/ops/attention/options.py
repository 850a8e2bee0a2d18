"""The attention operations' options."""

import numbers
from typing import Any, NamedTuple

from rtkernels.ops.attention.schedule import check_window
from rtkernels.ops.backends import check_backend


class Options(NamedTuple):
    scale: float
    backend: str
    return_lse: bool
    k_scale: float
    v_scale: float
    window: int | None
    soft_cap: float | None
    causal: bool
    exact: bool
    chunked: bool
    split: bool


def check_options(
    scale: Any,
    backend: Any,
    return_lse: Any,
    k_scale: Any,
    v_scale: Any,
    exact: Any,
    window: Any = None,
    soft_cap: Any = None,
    causal: Any = True,
    chunked: Any = False,
    split: Any = True,
) -> Options:
    check_backend(backend)
    scale, k_scale, v_scale = positive("scale", scale), positive("k_scale", k_scale), positive("v_scale", v_scale)
    positive("scale times the cache's scale", scale * k_scale)
    if soft_cap is not None:
        soft_cap = positive("soft_cap", soft_cap)
        positive("scale over soft_cap", scale * k_scale / soft_cap)
    if (exact or chunked) and not causal:
        name = "exact" if exact else "chunked"
        raise ValueError(f"{name} is for queries that see nothing after themselves; pass causal=True")
    if chunked and window is None:
        raise ValueError("chunked is set without window, which is the size of a chunk")
    flags = bool(causal), bool(exact), bool(chunked), bool(split)
    return Options(scale, backend, bool(return_lse), k_scale, v_scale, check_window(window), soft_cap, *flags)


def positive(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; it should be a Python number")
    if not 1e-30 < float(value) < 1e30:
        raise ValueError(f"{name} is {value}; it should be positive and finite, between 1e-30 and 1e30")
    return float(value)
