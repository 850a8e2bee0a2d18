"""The stop tokens that accept_tree and append_tokens take. They travel in the kernel's parameters."""

from collections.abc import Iterable
from typing import Any

from rtkernels.dispatch.operation import integer
from rtkernels.dispatch.structs import Filled, Struct
from rtkernels.runtime.array import is_device_array

MAX_STOP_TOKENS = 63

_STOP_TOKENS = Struct("tree/accept_tree.cuh", "StopTokens", count="int32", tokens=("int32", MAX_STOP_TOKENS))


def check_stop_tokens(given: Any) -> tuple[int, ...]:
    if given is None:
        return ()
    if not isinstance(given, (list, tuple)):
        if is_device_array(given):
            raise TypeError("stop_tokens is a device array; it should be a Python sequence, as it is fixed at launch")
        given = list(given) if isinstance(given, Iterable) else [given]
    if len(given) > MAX_STOP_TOKENS:
        raise ValueError(f"stop_tokens has {len(given)} tokens; it should have at most {MAX_STOP_TOKENS}")
    return tuple([integer("a token of stop_tokens", token, -(2**31), 2**31 - 1) for token in given])


def stop_tokens_argument(tokens: tuple[int, ...]) -> Filled:
    return _STOP_TOKENS(count=len(tokens), tokens=tokens)
