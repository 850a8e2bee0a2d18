"""rope_store_kv: all between a grouped-query layer's QKV projection and its attention. rope: the queries' part."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import (
    Array,
    ArraySpec,
    Call,
    Operand,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.kv.layouts import FP8, HALF_TYPES, STORED_TYPES, aligned, gpu_dtype
from rtkernels.ops.kv.store import (
    CACHE,
    SCALE,
    TOKEN_INDEX,
    check_eps,
    check_flag,
    check_positions,
    check_scale,
    check_slots,
    scale_argument,
    token_views,
)
from rtkernels.ops.kv.store_kv import check_kv_shapes
from rtkernels.ops.layers.base import MAX_HEADS, PIECE, VALUES, WEIGHTING, check_weight_offset, check_width, weighting
from rtkernels.reference import kv as kv_reference
from rtkernels.reference import layers as reference
from rtkernels.runtime.device import Device

MAX_HEAD_SIZE, _WARPS_WIDTH = 512, 256

_FILE = "layers/rope_store_kv.cuh"
_THREADS = 128
_VARIANTS = {
    (dtype, stored, by_pieces, held): Variant(
        _FILE,
        f"rope_store_kv<{HALF_TYPES[dtype]}, {STORED_TYPES[stored]}, {str(by_pieces).lower()}, {held}, {_THREADS}>",
        _THREADS,
        serves=Serves(dtype, fp8_cache=stored == FP8),
    )
    for dtype in HALF_TYPES
    for stored, (by_pieces, held) in itertools.product((dtype, FP8), ((True, 1), (False, 1), (True, 2)))
}
_ANGLES = ArraySpec(("float32",), batched=False)
_BY_TOKEN = ("q", "k", "v", "out", "positions", "slots")
_PAIRING = Struct("layers/rope.cuh", "Pairing", half="int32", interleaved="bool")
_ARGUMENTS = Struct(
    _FILE,
    "RopeStoreKv<rtkernels::bf16, rtkernels::bf16>",
    **dict.fromkeys(("q", "k", "v", "out"), ARRAY),
    **dict.fromkeys(("positions", "slots"), INDICES),
    **dict.fromkeys(("cos_sin", "q_weight", "k_weight", "k_cache", "v_cache"), ARRAY),
    pages="int64",
    **dict.fromkeys(("max_position", "heads", "kv_heads", "pieces"), "uint32"),
    team_bits="int32",
    page_bits="int32",
    inverse_width="float32",
    eps="float32",
    weighting=WEIGHTING,
    k_scale=SCALE,
    v_scale=SCALE,
    pairing=_PAIRING,
)


class Options(NamedTuple):
    eps: float
    weight_offset: float | None
    interleaved: bool
    k_scale: float = 1.0
    v_scale: float = 1.0


class Rope(Operation):
    """To the kernel, it is a store of no KV heads."""

    name = "rope"
    inputs = {"q": VALUES, "cos_sin": _ANGLES, "positions": TOKEN_INDEX, "q_weight": optional(VALUES)}
    outputs = {"rotated": VALUES}
    options = Options
    variants = tuple(variant for (_, stored, *_), variant in _VARIANTS.items() if stored != FP8)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        q, cos_sin = call.q, call.cos_sin
        size = check_width(q, "H, D", PIECE, MAX_HEAD_SIZE)
        self.check_keys(call, options)
        _check_heads(q)
        call.positions.expect(q.shape[:-2], "one for each token of q")
        if len(cos_sin.shape) != 2 or not cos_sin.shape[0] or cos_sin.shape[1] % 2 or not 0 < cos_sin.shape[1] <= size:
            raise ValueError(
                f"cos_sin has shape {list(cos_sin.shape)}; it should be [max_position, R] and not empty, with R even "
                f"and at most the head size, {size}"
            )
        if size > _WARPS_WIDTH and (cos_sin.shape[1] != MAX_HEAD_SIZE or options.interleaved):
            raise ValueError(
                f"q has heads of {size}; over {_WARPS_WIDTH}, they and cos_sin should be {MAX_HEAD_SIZE} wide, and not "
                "interleaved"
            )
        for weight in _weights(call):
            weight.expect((size,), "one weight for each value of a head")
            weight.expect_dtype_of(q)
        return [q.shape]

    def check_keys(self, call: Call, options: Options) -> None:
        pass

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.q.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        (max_position, width), (*tokens, heads, size) = call.cos_sin.shape, call.q.shape
        given = {one.name: one for one in call.inputs} | {"out": call.outputs["rotated"]}
        pages, page_size, kv_heads = given["k_cache"].shape[:3] if "k_cache" in given else (0, 1, 0)
        by_pieces, held = not options.interleaved and width // 2 % PIECE == 0, -(-size // _WARPS_WIDTH)
        variant = _VARIANTS[gpu_dtype(call.q), given.get("k_cache", call.q).layout.dtype_name, by_pieces, held]
        if not call.q.layout.size:
            return []
        for weight in _weights(call):
            weight.expect_dense_rows()
        by_token = [name for name in _BY_TOKEN if name in given]
        views, outer, inner = token_views([given[name] for name in by_token], tuple(tokens))
        given |= zip(by_token, views, strict=True)
        team_bits = (size // (PIECE * held) - 1).bit_length()
        arguments = _ARGUMENTS(
            **{name: given.get(name) for name in (*_BY_TOKEN, "q_weight", "k_weight", "k_cache", "v_cache")},
            cos_sin=aligned(call.cos_sin, 16) if by_pieces else call.cos_sin,
            pages=pages,
            max_position=min(max_position, 2**31),
            heads=heads,
            kv_heads=kv_heads,
            pieces=size // PIECE,
            team_bits=team_bits,
            page_bits=page_size.bit_length() - 1,
            inverse_width=1 / size,
            eps=options.eps,
            weighting=weighting(options.weight_offset),
            k_scale=scale_argument(options.k_scale),
            v_scale=scale_argument(options.v_scale),
            pairing=_PAIRING(half=width // 2, interleaved=options.interleaved),
        )
        threads = (heads + kv_heads) << team_bits
        return [Step(variant, (inner, -(-threads // variant.threads), outer), [arguments])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        q, cos_sin, positions, weight = arrays
        placed = (positions >= 0) & (positions < len(cos_sin))
        rotated = reference.norm_and_rotate(q, weight, cos_sin[np.where(placed, positions, 0)], *options[:3])
        rotated[~placed] = 0
        return [rotated]


class RopeStoreKv(Rope):
    name = "rope_store_kv"
    inputs = {
        "q": VALUES,
        "k": VALUES,
        "v": VALUES,
        "cos_sin": _ANGLES,
        "positions": TOKEN_INDEX,
        "slots": TOKEN_INDEX,
        "k_cache": CACHE,
        "v_cache": CACHE,
        "q_weight": optional(VALUES),
        "k_weight": optional(VALUES),
    }
    variants = tuple(_VARIANTS.values())

    def check_keys(self, call: Call, options: Options) -> None:
        q, k = call.q, call.k
        check_kv_shapes(call, options.k_scale, options.v_scale)
        k.expect((*q.shape[:-2], k.shape[-2], q.shape[-1]), "with the tokens and the head size of q")
        _check_heads(k)
        q.expect_dtype_of(k)

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        cos_sin, positions, slots, k_cache = arrays[3:7]
        check_slots(slots, k_cache.shape[0] * k_cache.shape[1])
        check_positions(positions, slots, len(cos_sin))

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        q, k, v, cos_sin, positions, slots, k_cache, v_cache, q_weight, k_weight = arrays
        (keys,) = super().reference((k, cos_sin, positions, k_weight), options)
        kv_reference.store_kv(keys, v, slots, k_cache, v_cache, options.k_scale, options.v_scale)
        return super().reference((q, cos_sin, positions, q_weight), options)


def _check_heads(operand: Operand) -> None:
    if not 1 <= operand.shape[-2] <= MAX_HEADS:
        raise ValueError(f"{operand.name} has {operand.shape[-2]} heads; it should have from 1 to {MAX_HEADS}")


def _weights(call: Call) -> list[Operand]:
    return [one for one in call.inputs if one.name in ("q_weight", "k_weight")]


_ROPE, OPERATION = Rope(), RopeStoreKv()


def rope(
    q: Any,
    cos_sin: Any,
    positions: Any,
    *,
    q_weight: Any = None,
    eps: float = 1e-6,
    weight_offset: float | None = None,
    interleaved: bool = False,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """`q`, normed and rotated as by `rope_store_kv`, for a layer that has no such keys to store.

    A token whose position is outside `cos_sin` gets zeros.
    """
    options = Options(check_eps(eps), check_weight_offset(weight_offset), check_flag("interleaved", interleaved))
    return run(_ROPE, (q, cos_sin, positions, q_weight), options, out, stream, device)[0]


def rope_store_kv(
    q: Any,
    k: Any,
    v: Any,
    cos_sin: Any,
    positions: Any,
    slots: Any,
    k_cache: Any,
    v_cache: Any,
    *,
    q_weight: Any = None,
    k_weight: Any = None,
    eps: float = 1e-6,
    weight_offset: float | None = None,
    interleaved: bool = False,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """Rotate `q` and `k`, store `k` and `v` as `store_kv` does, and return the rotated `q`. `out` may be `q`.

    `q` is [..., H, D], and `k` and `v` are [..., kv_heads, D]: bfloat16, float16, or on the CPU float32, and perhaps
    slices of one projection. D is a multiple of 8 up to 256, or 512 with R = 512 in halves. `q_weight` and `k_weight`,
    [D] of the same type, each put an RMSNorm on every head first, with `weight_offset` as in `add_rms_norm`.

    `cos_sin` is float32 [max_position, R]: R / 2 cosines, then R / 2 sines. A head's first R values are rotated, in
    pairs (i, i + R / 2), or (2i, 2i + 1) if `interleaved`. `positions` and `slots` are int32 or int64 [...].

    The caches are [pages, page_size, kv_heads, D], of the same type or float8_e4m3fn. A negative slot is skipped.

    A token whose position is outside `cos_sin` gets a NaN key, and so NaN attention; in host arrays it is an error.
    """
    scales = check_scale("k_scale", k_scale), check_scale("v_scale", v_scale)
    options = Options(
        check_eps(eps), check_weight_offset(weight_offset), check_flag("interleaved", interleaved), *scales
    )
    inputs = (q, k, v, cos_sin, positions, slots, k_cache, v_cache, q_weight, k_weight)
    return run(OPERATION, inputs, options, out, stream, device)[0]
