"""sample_tokens: one token for each row of logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import (
    INT32,
    Array,
    ArraySpec,
    Call,
    Operation,
    Serves,
    Shape,
    Step,
    Variant,
    integer,
    optional,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import INDICES, Struct
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.logits.rows import (
    C_TYPES,
    LOGITS,
    TEMPERATURES,
    Rows,
    check_temperatures,
    host_temperatures,
    split_temperature,
    split_vocab,
    temperature_argument,
)
from rtkernels.reference import logits as reference
from rtkernels.runtime.device import Device

_POSITIONS = Struct("logits/sample_tokens.cuh", "Positions", given=INDICES, kind="int32")
_ROW_INDEX, _ONE_FOR_ALL, _ONE_EACH = range(3)


class Options(NamedTuple):
    one_temperature: float | None


def _sample(dtype: str, threads: int) -> Variant:
    return Variant(
        "logits/sample_tokens.cuh", f"sample_tiles<{C_TYPES[dtype]}, {threads}>", threads, serves=Serves(dtype)
    )


def _argmax(dtype: str, blocks: int, threads: int, loads: int) -> Variant:
    shared_bytes = blocks * threads // 4 + 8
    entry = f"sm90_argmax<{C_TYPES[dtype]}, {blocks}, {threads}, {loads}, {shared_bytes}>"
    return Variant("logits/sm90_argmax.cuh", entry, threads, shared_bytes, only_arch="sm_90a", serves=Serves(dtype))


_CLUSTER = 8
_SAMPLE = {dtype: _sample(dtype, 128) for dtype in C_TYPES}
_MERGE = Variant("logits/sample_tokens.cuh", "merge_tiles<128>", 128)
_ARGMAX = {dtype: _argmax(dtype, _CLUSTER, 128, 5) for dtype in C_TYPES}


def _suits_clusters(rows: Rows, device: Device) -> bool:
    """Short rows leave most of a cluster idle, which matters only when there are many."""
    long_or_few = rows.tiles >= 2 * _CLUSTER or rows.count <= device.sm_count
    return device.arch == "sm_90a" and device.has_clusters and long_or_few


class SampleTokens(Operation):
    name = "sample_tokens"
    inputs = {
        "logits": LOGITS,
        "temperature": TEMPERATURES,
        "seeds": optional(ArraySpec(("int64", "uint64", "int32"), per_request=True)),
        "positions": optional(ArraySpec(("int64", "int32"), per_request=True)),
    }
    outputs = {"tokens": INT32}
    options = Options
    variants = (*_SAMPLE.values(), _MERGE, *_ARGMAX.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        outer, _ = split_vocab(call)
        call.expect_per_request(call.temperature, call.seeds)
        if call.positions is not None and call.positions.shape:
            call.positions.expect(outer, "one for each row of logits")
        return [outer]

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        number = options.one_temperature
        rows = Rows(call)
        if not rows.count:
            return []
        logits, tokens = rows.view(call.logits), rows.view(call.outputs["tokens"])
        if number == 0 and _suits_clusters(rows, device):
            return [Step(_ARGMAX[rows.dtype], rows.count * _CLUSTER, (logits, rows.axes, tokens), _CLUSTER)]
        sample, tiles = _SAMPLE[rows.dtype], rows.count * rows.tiles
        winners = call.scratch((2 * tiles,), "int32")
        if call.positions is None:
            positions = _POSITIONS(given=None, kind=_ROW_INDEX)
        else:
            positions = _POSITIONS(
                given=rows.view(call.positions), kind=_ONE_EACH if call.positions.shape else _ONE_FOR_ALL
            )
        noise = (temperature_argument(call, number), call.seeds, positions)
        return [
            Step(sample, -(-32 * tiles // sample.threads), (logits, rows.axes, *noise, winners)),
            Step(_MERGE, -(-32 * rows.count // _MERGE.threads), (winners, rows.axes, tokens)),
        ]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        check_temperatures(arrays[1])

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        (logits, temperatures, seeds, positions), number = arrays, options.one_temperature
        outer = logits.shape[:-1]
        if positions is None:
            positions = np.arange(np.prod(outer)).reshape(outer)
        positions = np.broadcast_to(positions.T, outer[::-1]).T  # one number arrives as one a request
        return [reference.sample_tokens(logits, host_temperatures(logits, temperatures, number), seeds, positions)]


OPERATION = SampleTokens()


def sample_tokens(
    logits: Any,
    *,
    temperature: Any = 0.0,
    seeds: Any = None,
    positions: Any = None,
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """A token for each row of `logits` [..., V]: a draw from softmax(logits / temperature), or at 0 the argmax.

    `temperature` is a number or one for each request, which is axis 0. Sampling needs `seeds` [B]. The noise is a
    function of the seed, the row's entry in `positions` [...], and the token id. Without `positions` the row's index
    in the batch stands in, so change the seeds at each step.
    """
    temperatures, number = split_temperature(temperature)
    if seeds is None and number != 0:
        raise ValueError(
            f"seeds is None, but temperature is {'an array' if number is None else number}; "
            "seeds should hold a 64-bit integer for each request"
        )
    if isinstance(seeds, (int, np.integer)):
        seeds = (integer("seeds", seeds, -(2**63), 2**64 - 1) + 2**63) % 2**64 - 2**63
    elif isinstance(seeds, (list, tuple)) and all(type(seed) is int and -(2**63) <= seed < 2**64 for seed in seeds):
        seeds = np.array([seed % 2**64 for seed in seeds], np.uint64)  # NumPy might make floats of them
    inputs = (logits, temperatures, seeds, positions)
    return run(OPERATION, inputs, Options(number), out, stream, device, workspace)[0]
