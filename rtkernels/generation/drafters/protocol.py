"""What a Generator asks of a drafter."""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from rtkernels import Accepted, Tree


class Requests(NamedTuple):
    """A batch as it stands on the model's device. The tensors keep their addresses from step to step."""

    tokens: Tensor
    """int32 [B, max_length]: each request's prompt and its output so far, from column 0."""
    lengths: Tensor
    """int32 [B]: `tokens[b, lengths[b]]` is the newest token, and so the root of the next tree. Negative for a request
    that has ended."""
    temperature: Tensor
    """float32 [B]: 0 where decoding is greedy."""


class TargetOutput(NamedTuple):
    """What the target model made of n tokens of each request."""

    logits: Tensor
    """[B, n, V]."""


@runtime_checkable
class Drafter(Protocol):
    """`draft` and `learn` are captured in a CUDA graph: they must not wait for the GPU, and must keep their state in
    tensors that they update in place. A drafter decides only how fast tokens come, never which."""

    max_depth: int
    """The `max_depth` of its trees."""

    def read_prompt(self, requests: Requests, start: int, output: TargetOutput) -> None:
        """`output` follows tokens `start` to `start + n - 1`. Those from `requests.lengths[b]` on are padding."""

    def draft(self, requests: Requests, budget: int) -> Tree:
        """A tree of `budget + 1` nodes for each request, whose root is its newest token."""

    def learn(self, requests: Requests, tree: Tree, output: TargetOutput, accepted: Accepted) -> None:
        """`output` follows each node of `tree`. `requests` doesn't hold the accepted tokens yet."""
