"""store_shared_kv: normalise, rotate and store the head that DeepSeek-V4 uses as both key and value."""

from collections.abc import Sequence
from typing import Any

from rtkernels.dispatch.operation import Array, Call, Serves, Shape, Step, Variant
from rtkernels.dispatch.run import run
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.kv.store import CACHE, SOURCES, Options, Store, check_eps, check_flag, store_argument
from rtkernels.reference import kv as reference
from rtkernels.runtime.device import Device

_THREADS = 128
_VARIANTS = {
    dtype: Variant("kv/store_shared_kv.cuh", f"store_shared_kv<{name}, {_THREADS}>", _THREADS, serves=Serves(dtype))
    for dtype, name in HALF_TYPES.items()
}


class StoreSharedKv(Store):
    name = "store_shared_kv"
    inputs = {**SOURCES, "cache": CACHE}
    variants = tuple(_VARIANTS.values())
    width = normed_width = reference.LATENT_WIDTH

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        call.cache.expect_dtype_of(call.x)
        return super().output_shapes(call, options)

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        if not call.x.layout.size:
            return []
        argument, outer, inner = store_argument(call, call.cache, options)
        return [Step(_VARIANTS[gpu_dtype(call.cache)], (-(-inner // (_THREADS // 32)), outer), [argument])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        x, weight, cos_sin, positions, slots, cache = arrays
        reference.store_shared_kv(x, weight, cos_sin, positions, slots, cache, options.eps, options.interleaved)
        return []


OPERATION = StoreSharedKv()


def store_shared_kv(
    x: Any,
    weight: Any,
    cos_sin: Any,
    positions: Any,
    slots: Any,
    cache: Any,
    *,
    eps: float = 1e-6,
    interleaved: bool = True,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Write `x` [..., 512] to `slots` of `cache` [pages, page_size, 512]: RMSNorm, then RoPE on the last 64.

    That is DeepSeek-V4's, for its window's tokens and its pooled entries alike. `x` and `cache` are both bfloat16, both
    float16, or on the CPU float32. The rest is as in `store_mla_kv`, but that a NaN is stored as it is, as keys
    are values here. Attending with `exact=True`, or to each node's own list, keeps other branches' bits.
    """
    options = Options(check_eps(eps), check_flag("interleaved", interleaved))
    run(OPERATION, (x, weight, cos_sin, positions, slots, cache), options, None, stream, device)
