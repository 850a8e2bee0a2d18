"""store_mla_kv: normalise, rotate and store MLA's latent keys."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array, ArraySpec, Call, Step, Variant
from rtkernels.ops.kv.store import C_TYPES, SOURCES, Options, Store, store_argument, store_options
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_THREADS = 128
_CACHE = ArraySpec(("bfloat16", "float16"), batched=False, written=True, alignment=16)
_BY_TYPES = {
    (x, cache): Variant("kv/store_mla_kv.cuh", f"store_mla_kv<{C_TYPES[x]}, {C_TYPES[cache]}, {_THREADS}>", _THREADS)
    for x in C_TYPES
    for cache in _CACHE.dtypes
}


class StoreMlaKv(Store):
    name = "store_mla_kv"
    inputs = {**SOURCES, "cache": _CACHE}
    variants = tuple(_BY_TYPES.values())
    normed_width = reference.LATENT_WIDTH
    width = normed_width + reference.ROPE_WIDTH

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        if not call.x.layout.size:
            return []
        variant = _BY_TYPES[call.x.layout.dtype.name, call.cache.layout.dtype.name]
        argument, outer, inner = store_argument(call, call.cache, options)
        return [Step(variant, (-(-inner // (variant.threads // 32)), outer), [argument])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, weight, cos_sin, positions, slots, cache = arrays
        reference.store_mla_kv(x, weight, cos_sin, positions, slots, cache, options.eps, options.interleaved)
        return []


OPERATION = StoreMlaKv()


def store_mla_kv(
    x: Any,
    weight: Any,
    cos_sin: Any,
    positions: Any,
    slots: Any,
    cache: Any,
    *,
    eps: float = 1e-6,
    interleaved: bool = True,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Write `x` [..., 576] to `slots` of `cache` [pages, page_size, 576]: RMSNorm on the first 512, RoPE on the rest.

    `cos_sin` [max_position, 64] holds 32 cosines, then 32 sines. `interleaved` pairs dimensions (2i, 2i + 1), and
    else (i, i + 32). A negative slot is skipped.
    """
    inputs = (x, weight, cos_sin, positions, slots, cache)
    OPERATION.run(inputs, store_options(eps, interleaved), out, stream, device)
