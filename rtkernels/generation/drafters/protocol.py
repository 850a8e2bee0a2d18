"""What a Generator asks of a drafter."""

from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from rtkernels import Accepted, Tree


class Requests(NamedTuple):
    """A batch as it stands on the model's device. The tensors keep their addresses from step to step, but a row
    may pass to another request."""

    tokens: Tensor
    """int32 [B, max_length]: each request's prompt and its output so far, from column 0."""
    lengths: Tensor
    """int32 [B]: `tokens[b, lengths[b]]` is the newest token, and so the root of the next tree. Negative for a request
    that has ended."""
    temperature: Tensor
    """float32 [B]: 0 where decoding is greedy."""
    block_table: Tensor | None = None
    """int32 [B, max_pages], for a drafter with a paged cache of its own. It has room for `max_depth + 1` tokens beyond
    any prefix, or for the step's nodes if those are more."""


class TargetOutput(NamedTuple):
    """What the target model made of n tokens of each request."""

    logits: Tensor
    """[B, n, V]. None for a prompt, if the drafter has `target_layers`."""
    hidden_states: Tensor | None = None
    """[B, n, len(target_layers) * hidden]: those layers' outputs, side by side."""


@runtime_checkable
class Drafter(Protocol):
    """`draft` and `learn` are captured in a CUDA graph: they must not wait for the GPU, and must keep their state in
    tensors that they update in place. A drafter decides only how fast tokens come, never which.

    More members are optional:

    - `target_layers`, a sequence of layer numbers, asks for hidden states. The drafter then sees every token.
    - `reserve(pages, page_size, max_length)` asks it for a cache of that many pages, which `requests.block_table`
      numbers. It comes before a call that may need more than any before. What it returns is kept as long as the graphs.
    - `resizable = True` promises that `reserve` keeps the pages' addresses and contents. It is then called whenever the
      number of pages in use changes, and with 0 after each call.
    - `copy_page(page, to)` copies one of those pages. Without it, equal prompts are each prefilled.
    - `takes_padding = True` has `read_prompt` given padded chunks, as it must to be part of their graphs.
    - `weight_bytes` is how much a draft reads, for `budget="auto"`.
    - `fit(model)` is called when a Generator takes the drafter, and again after the model has changed.
    """

    max_depth: int
    """The `max_depth` of its trees."""

    def read_prompt(self, requests: Requests, start: int, output: TargetOutput) -> None:
        """`output` follows tokens `start` to `start + n - 1`. Those from `requests.lengths[b]` on are padding."""

    def draft(self, requests: Requests, budget: int) -> Tree:
        """A tree of `budget + 1` nodes for each request, whose root is its newest token."""

    def learn(self, requests: Requests, tree: Tree, output: TargetOutput, accepted: Accepted) -> None:
        """`output` follows each node of `tree`. `requests` doesn't hold the accepted tokens yet."""
