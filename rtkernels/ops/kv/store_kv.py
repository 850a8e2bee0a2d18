"""store_kv: scatter a grouped-query model's keys and values into their slots."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch import run as dispatch
from rtkernels.dispatch.operation import Array, ArraySpec, Call, Operation, Shape, Step, Variant
from rtkernels.ops.kv.layouts import HALF_TYPES, check_cache, like_cache
from rtkernels.ops.kv.store import MAX_TOKENS, TOKEN_INDEX, check_slots, token_views
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_THREADS = 128
_PIECE = 8  # elements in 16 bytes
_VARIANT = Variant("kv/store_kv.cuh", f"store_kv<{_THREADS}>", _THREADS)
_ROWS = ArraySpec(tuple(HALF_TYPES), batched=False, alignment=16)
_CACHE = ArraySpec(tuple(HALF_TYPES), batched=False, written=True, alignment=16)


class StoreKv(Operation):
    name = "store_kv"
    inputs = {"k": _ROWS, "v": _ROWS, "slots": TOKEN_INDEX, "k_cache": _CACHE, "v_cache": _CACHE}
    outputs: dict[str, ArraySpec] = {}
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, options: None) -> Sequence[Shape]:
        k, cache = call.k, call.k_cache
        if len(cache.shape) != 4 or cache.shape[3] % _PIECE:
            raise ValueError(
                f"k_cache has shape {list(cache.shape)}; it should be [pages, page_size, kv_heads, D], with D a "
                f"multiple of {_PIECE}"
            )
        check_cache(cache, "rows")
        call.v_cache.expect(cache.shape, "like k_cache")
        if k.shape[-2:] != cache.shape[2:]:
            raise ValueError(
                f"k has shape {list(k.shape)}; it should be [..., {cache.shape[2]}, {cache.shape[3]}], like k_cache"
            )
        if k.layout.size > MAX_TOKENS * _PIECE:
            raise ValueError(f"k holds {k.layout.size} values; it should hold at most {MAX_TOKENS * _PIECE}")
        call.v.expect(k.shape, "like k")
        call.slots.expect(k.shape[:-2], "one for each token of k")
        for operand in (k, call.v, call.v_cache):
            if operand.layout.dtype != cache.layout.dtype:
                raise TypeError(
                    f"{operand.name} is {operand.layout.dtype}; it should be {cache.layout.dtype}, like k_cache"
                )
        return []

    def steps(self, call: Call, options: None, device: Device) -> Sequence[Step]:
        if not call.k.layout.size:
            return []
        pages, page_size, heads, width = call.k_cache.shape
        views, outer, inner = token_views((call.k, call.v, call.slots), call.slots.shape)
        sizes = struct.pack("q3Ii", pages, inner, heads, width // _PIECE, page_size.bit_length() - 1)
        blocks = math.ceil(inner * heads * width // _PIECE / _THREADS)
        return [Step(_VARIANT, (blocks, outer), [(*views, call.k_cache, call.v_cache, sizes)])]

    def check_values(self, arrays: Sequence[Array], options: None) -> None:
        _, _, slots, cache, _ = arrays
        check_slots(slots, cache.shape[0] * cache.shape[1])

    def reference(self, arrays: Sequence[Array], options: None) -> Sequence[Array]:
        reference.store_kv(*arrays)
        return []


OPERATION = StoreKv()


def store_kv(
    k: Any, v: Any, slots: Any, k_cache: Any, v_cache: Any, *, out: Any = None, stream: Any = None, device: Any = None
) -> None:
    """Write `k` and `v` [..., kv_heads, D] to `slots` [...] of caches [pages, page_size, kv_heads, D], as they are.

    A negative slot is skipped.
    """
    if out is not None and not (isinstance(out, tuple | list) and [*map(id, out)] == [id(k_cache), id(v_cache)]):
        raise TypeError(f"out is a {type(out).__name__}; store_kv writes its caches, so it should be those two or None")
    if isinstance(k_cache, np.ndarray):
        k, v = like_cache("k", k, "k_cache", k_cache), like_cache("v", v, "k_cache", k_cache)
    dispatch.run(OPERATION, (k, v, slots, k_cache, v_cache), None, None, stream, device)
