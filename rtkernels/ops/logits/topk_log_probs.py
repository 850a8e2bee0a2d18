"""topk_log_probs: the most probable tokens of each row of logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import (
    FLOAT32,
    INT32,
    Array,
    Call,
    Operand,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    integer,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.logits.per_request import for_reference
from rtkernels.ops.logits.rows import (
    C_TYPES,
    LOGITS,
    PACK,
    TEMPERATURES,
    TILE,
    Rows,
    a_warp_each,
    check_temperatures,
    for_each_dtype,
    split_temperature,
    split_vocab,
    temperature_argument,
)
from rtkernels.reference import logits as reference
from rtkernels.runtime.device import Device

MAX_K = 2048
MAX_GROUP_SHIFT = 4
"""A group is 1 << shift packs."""


class Options(NamedTuple):
    k: int
    one_temperature: float | None


def _select(dtype: str, threads: int, packs: int) -> Variant:
    size = np.dtype(dtype).itemsize
    shared_bytes = packs * ((PACK + 2) * size + 4) + 2080 * size + 1024
    entry = f"select_top_k<{C_TYPES[dtype]}, {threads}, {packs}, {shared_bytes}>"
    return Variant("logits/select_top_k.cuh", entry, threads, shared_bytes, serves=Serves(dtype))


SUMMARIZE = for_each_dtype("summarize_tiles.cuh", "summarize_tiles<{T}, {threads}>", threads=128)
_SELECT = {dtype: {512: _select(dtype, 512, 512), MAX_K: _select(dtype, 1024, MAX_K)} for dtype in C_TYPES}
"""By the packs that they can read a second time."""


def top_k_steps(call: Call, options: Options, log_probs: Operand, token_ids: Operand) -> list[Step]:
    k, number = options
    rows = Rows(call)
    if not rows.count:
        return []
    shift = _group_shift(rows, k)
    select = next(variant for packs, variant in _SELECT[rows.dtype].items() if k << shift <= packs)
    logits = (rows.view(call.logits), rows.axes, temperature_argument(call, number))
    first, masses, maxima = summarize(call, rows, logits, shift)
    results = (rows.view(log_probs), rows.view(token_ids))
    return [first, Step(select, rows.count, (*logits, masses, maxima, shift, *results, k))]


def summarize(call: Call, rows: Rows, logits: Sequence[Any], shift: int) -> tuple[Step, Operand, Operand]:
    """The step, and the masses and maxima that it writes. `logits` are its first three arguments."""
    tiles = rows.count * rows.tiles
    masses = call.scratch((2 * tiles,), "float32")
    maxima = call.scratch((tiles * (TILE // PACK >> shift),), rows.dtype)
    return a_warp_each(SUMMARIZE[rows.dtype], tiles, (*logits, masses, maxima, shift)), masses, maxima


def _group_shift(rows: Rows, k: int) -> int:
    """Larger groups leave fewer maxima to choose from, but more logits to read again."""
    maxima = rows.tiles * TILE // PACK
    fitting = [shift for shift in range(MAX_GROUP_SHIFT + 1) if k << shift <= MAX_K]
    return min(fitting, key=lambda shift: (maxima >> shift) + (k * PACK << shift))


def check_k(k: int, vocab: int) -> None:
    if k > vocab:
        raise ValueError(f"k is {k}; it should be at most {vocab}, the length of logits' last axis")


class TopkLogProbs(Operation):
    name = "topk_log_probs"
    inputs = {"logits": LOGITS, "temperature": TEMPERATURES}
    outputs = {"log_probs": FLOAT32, "token_ids": INT32}
    options = Options
    variants = (*SUMMARIZE.values(), *(variant for sizes in _SELECT.values() for variant in sizes.values()))

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        outer, vocab = split_vocab(call)
        check_k(options.k, vocab)
        call.expect_per_request(call.temperature)
        return [(*outer, options.k)] * 2

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        return top_k_steps(call, options, **call.outputs)

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        check_temperatures(arrays[1])

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        (logits, temperatures), (k, number) = arrays, options
        return reference.topk_log_probs(logits, for_reference(logits, temperatures, number), k)


OPERATION = TopkLogProbs()


def topk_log_probs(
    logits: Any,
    k: int,
    *,
    temperature: Any = 1.0,
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Any, Any]:
    """The `k` greatest of log_softmax(logits / temperature) along the last axis, and their token ids, best first.

    `logits` is [..., V], and both results are [..., k]. Equal logits go to the lower id, and NaN counts as -inf.
    `temperature` is a number or one for each request, which is axis 0.
    """
    temperatures, number = split_temperature(temperature)
    options = Options(integer("k", k, 1, MAX_K), number)
    log_probs, token_ids = run(OPERATION, (logits, temperatures), options, out, stream, device, workspace)
    return log_probs, token_ids
