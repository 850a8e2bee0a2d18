"""token_log_probs: the log-probability of one chosen token in each row of logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import FLOAT32, INDEX, Array, Call, Operation, Shape, Step, refuse_where
from rtkernels.dispatch.run import run
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.logits.per_request import for_reference
from rtkernels.ops.logits.rows import (
    LOGITS,
    TEMPERATURES,
    Rows,
    a_warp_each,
    check_temperatures,
    for_each_dtype,
    split_temperature,
    split_vocab,
    temperature_argument,
)
from rtkernels.ops.logits.topk_log_probs import MAX_GROUP_SHIFT, SUMMARIZE, summarize
from rtkernels.reference import logits as reference
from rtkernels.runtime.device import Device

_PICK = for_each_dtype("token_log_probs.cuh", "pick_log_probs<{T}, {threads}>", threads=128)


class Options(NamedTuple):
    one_temperature: float | None


class TokenLogProbs(Operation):
    name = "token_log_probs"
    inputs = {"logits": LOGITS, "tokens": INDEX, "temperature": TEMPERATURES}
    outputs = {"log_probs": FLOAT32}
    options = Options
    variants = (*SUMMARIZE.values(), *_PICK.values())

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        outer, _ = split_vocab(call)
        call.tokens.expect(outer, "one for each row of logits")
        call.expect_per_request(call.temperature)
        return [outer]

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        rows = Rows(call)
        if not rows.count:
            return []
        logits = (rows.view(call.logits), rows.axes, temperature_argument(call, options.one_temperature))
        first, masses, _ = summarize(call, rows, logits, MAX_GROUP_SHIFT)
        arguments = (*logits, masses, rows.view(call.tokens), rows.view(call.outputs["log_probs"]))
        return [first, a_warp_each(_PICK[rows.dtype], rows.count, arguments)]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        logits, tokens, temperatures = arrays
        vocab = logits.shape[-1]
        refuse_where("tokens", tokens, tokens >= vocab, f"it should be below {vocab}, the length of logits' last axis")
        check_temperatures(temperatures)

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        logits, tokens, temperatures = arrays
        return [reference.token_log_probs(logits, tokens, for_reference(logits, temperatures, options.one_temperature))]


OPERATION = TokenLogProbs()


def token_log_probs(
    logits: Any,
    tokens: Any,
    *,
    temperature: Any = 1.0,
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """log_softmax(logits / temperature) at one token of each row, as float32 [...].

    `logits` is bfloat16, float16 or float32 [..., V], and `tokens` int32 or int64 [...]. A negative id marks padding,
    and gets -inf. `temperature` is a number or float32 [B], where B is axis 0. No sampling filter is applied.
    """
    temperatures, number = split_temperature(temperature)
    return run(OPERATION, (logits, tokens, temperatures), Options(number), out, stream, device, workspace)[0]
