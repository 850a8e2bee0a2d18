"""append_tokens: add the accepted tokens to each request's text, and end the requests that are done."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rtkernels.dispatch.operation import (
    COUNT,
    INDEX,
    Array,
    ArraySpec,
    Call,
    Operation,
    Shape,
    Step,
    Variant,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.ops.results import Accepted, require_accepted
from rtkernels.ops.tree.stop_tokens import check_stop_tokens, stop_tokens_argument
from rtkernels.reference import text as reference
from rtkernels.runtime.device import Device

_STATE = ArraySpec(("int32",), written=True)
_VARIANT = Variant("tree/append_tokens.cuh", "append_tokens", 32)


class Options(NamedTuple):
    stop_tokens: tuple[int, ...]


class AppendTokens(Operation):
    name = "append_tokens"
    inputs = {
        "accepted.counts": COUNT,
        "accepted.tokens": INDEX,
        "text": _STATE,
        "lengths": _STATE,
        "remaining": _STATE,
    }
    options = Options
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        call.split_batch(call.tokens, "L + 1")
        if len(call.text.shape) != len(call.tokens.shape) or call.text.shape[:-1] != call.batch_shape:
            raise ValueError(f"text has shape {list(call.text.shape)}; it should have a row for each request")
        call.expect_per_request(call.counts)
        for operand in (call.lengths, call.remaining):
            operand.expect(call.batch_shape, "one value a request")
        return []

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        stops = stop_tokens_argument(options.stop_tokens)
        return [Step(_VARIANT, call.batch, (*call.inputs, stops, call.tokens.shape[-1], call.text.shape[-1]))]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        counts, most = arrays[0], arrays[1].shape[-1]
        refuse_where("accepted.counts", counts, (counts < 0) | (counts > most), f"it should be from 0 to {most}")

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        counts, emitted, text, lengths, remaining = arrays
        reference.append_tokens(counts, emitted, text, lengths, remaining, options.stop_tokens)
        return []


OPERATION = AppendTokens()


def append_tokens(
    accepted: Accepted,
    text: Any,
    lengths: Any,
    remaining: Any,
    *,
    stop_tokens: Iterable[int] | None = None,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Write each request's accepted tokens into `text` [B, max_length], after its root at `lengths[b]`.

    `lengths` [B] grows by their number, and `remaining` [B] shrinks by it. All three are int32, and updated in place.
    A request ends at one of `stop_tokens`, or when nothing remains or its row is full. It then becomes a padding
    request, of length -1 with 0 remaining.
    """
    inputs = (require_accepted(accepted).counts, accepted.tokens, text, lengths, remaining)
    run(OPERATION, inputs, Options(check_stop_tokens(stop_tokens)), None, stream, device)
