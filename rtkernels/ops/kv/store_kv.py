"""store_kv: scatter a grouped-query model's keys and values into their slots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch.operation import Array, ArraySpec, Call, NoOptions, Operation, Shape, Step, Variant
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, check_cache, like_cache
from rtkernels.ops.kv.store import MAX_TOKENS, TOKEN_INDEX, check_slots, token_views
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_THREADS = 128
_PIECE = 8  # elements in 16 bytes
_VARIANT = Variant("kv/store_kv.cuh", f"store_kv<{_THREADS}>", _THREADS)
_ROWS = ArraySpec(tuple(HALF_TYPES), batched=False, alignment=16)
_CACHE = ArraySpec(tuple(HALF_TYPES), batched=False, written=True, alignment=16)
_ARGUMENTS = Struct(
    "kv/store_kv.cuh",
    "StoreKv",
    k=ARRAY,
    v=ARRAY,
    slots=INDICES,
    k_cache=ARRAY,
    v_cache=ARRAY,
    pages="int64",
    tokens="uint32",
    heads="uint32",
    pieces="uint32",
    page_bits="int32",
)


class StoreKv(Operation):
    name = "store_kv"
    inputs = {"k": _ROWS, "v": _ROWS, "slots": TOKEN_INDEX, "k_cache": _CACHE, "v_cache": _CACHE}
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, options: NoOptions) -> Sequence[Shape]:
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
            operand.expect_dtype_of(cache)
        return []

    def steps(self, call: Call, options: NoOptions, device: Device) -> Sequence[Step]:
        if not call.k.layout.size:
            return []
        pages, page_size, heads, width = call.k_cache.shape
        (k, v, slots), outer, inner = token_views((call.k, call.v, call.slots), call.slots.shape)
        arguments = _ARGUMENTS(
            k=k,
            v=v,
            slots=slots,
            k_cache=call.k_cache,
            v_cache=call.v_cache,
            pages=pages,
            tokens=inner,
            heads=heads,
            pieces=width // _PIECE,
            page_bits=page_size.bit_length() - 1,
        )
        blocks = math.ceil(inner * heads * width // _PIECE / _THREADS)
        return [Step(_VARIANT, (blocks, outer), [arguments])]

    def check_values(self, arrays: Sequence[Array], options: NoOptions) -> None:
        _, _, slots, cache, _ = arrays
        check_slots(slots, cache.shape[0] * cache.shape[1])

    def reference(self, arrays: Sequence[Array], options: NoOptions) -> Sequence[Array]:
        reference.store_kv(*arrays)
        return []


OPERATION = StoreKv()


def store_kv(
    k: Any, v: Any, slots: Any, k_cache: Any, v_cache: Any, *, out: Any = None, stream: Any = None, device: Any = None
) -> None:
    """Write `k` and `v` [..., kv_heads, D] to `slots` [...] of caches [pages, page_size, kv_heads, D], as they are.

    A negative slot is skipped.
    """
    if out is not None and not (
        isinstance(out, (tuple, list)) and len(out) == 2 and out[0] is k_cache and out[1] is v_cache
    ):
        raise TypeError(f"out is a {type(out).__name__}; store_kv writes its caches, so it should be those two or None")
    if isinstance(k_cache, np.ndarray):
        k, v = like_cache("k", k, "k_cache", k_cache), like_cache("v", v, "k_cache", k_cache)
    run(OPERATION, (k, v, slots, k_cache, v_cache), NoOptions(), None, stream, device)
