"""The general path: the model's own layers, with our attention and recurrences."""

from typing import Any

import torch
from torch import Tensor

from rtkernels.generation.models import interface
from rtkernels.generation.models.anatomy import Anatomy, refusal
from rtkernels.generation.models.base import Target, columns
from rtkernels.generation.models.experts import adopt_experts
from rtkernels.generation.models.query_scales import scale_queries
from rtkernels.generation.models.rope import Frequencies
from rtkernels.generation.state.keys_and_values import aligned, as_rows
from rtkernels.generation.state.passes import Pass, PromptPass, TreePass


class GeneralTarget(Target):
    path = "general"

    @property
    def run_class(self) -> type["Run"]:
        return Run

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        super().__init__(model, anatomy)
        self.shadow = interface.with_our_attention(model)
        self.frequencies = Frequencies(self.shadow)
        adopt_experts(self.shadow, self.experts)
        self.shadow.get_output_embeddings().register_forward_pre_hook(_before_the_head, prepend=True)

    def start(self, length: int, positions: int, long: bool) -> None:
        self.frequencies.choose(long)

    def prefill(self, tokens: Tensor, at: PromptPass, last: Tensor) -> tuple[Tensor, Tensor]:
        """The head is given only the last columns, so a prompt's logits are never all made."""
        run = self.run_class(at, self.anatomy, last)
        logits = self._call(tokens, run)
        if len(run.hidden) != 1 or run.hidden[0].shape[:2] != tokens.shape:
            raise refusal(self.model, "its logits don't come from one call of its output embeddings")
        return run.hidden[0], logits

    def verify(self, tokens: Tensor, at: TreePass) -> Tensor:
        return self._call(tokens, self.run_class(at, self.anatomy))

    def head(self, hidden: Tensor) -> Tensor:
        return self.model.get_output_embeddings()(hidden)

    def _call(self, tokens: Tensor, run: "Run") -> Tensor:
        """The model's own logits, since many scale or cap what their head gives."""
        wanted, types = run.at.layer_outputs, run.at.token_types
        output = interface.run(
            self.shadow,
            run,
            input_ids=tokens.long(),
            attention_mask=torch.ones_like(tokens),  # with none, some models wait for the GPU to look for padding
            # Nodes beyond the model's last position are never accepted, but a table of positions has no row for them.
            position_ids=run.at.positions.clamp(max=self.anatomy.max_positions - 1).long(),
            use_cache=False,
            output_hidden_states=bool(wanted),
            return_dict=True,
            **{} if types is None else {"token_type_ids": types[:, None].expand_as(tokens).long()},
        )
        wanted |= {index: output.hidden_states[index + 1] for index in wanted}
        return output.logits


class Run:
    """One pass through the shadow, whose layers call back."""

    def __init__(self, at: Pass, anatomy: Anatomy, last: Tensor | None = None) -> None:
        self.at, self.dtype, self.last = at, anatomy.dtype, last
        self.sources, self.recurrent = iter(anatomy.sources), iter(at.states[len(anatomy.layers) :])
        self.hidden: list[Tensor] = []

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, s_aux: Any = None, **_: Any) -> Tensor:
        state, is_own = self.at.states[(source := next(self.sources)).state], source.is_own
        if is_own:
            state.store(self.at, *(as_rows(heads.to(self.dtype), state.layer.head_size) for heads in (k, v)))
        q = as_rows(scale_queries(module, q, self.at).to(self.dtype), state.layer.head_size)
        return self.mix(module, state, q, None if s_aux is None else s_aux.float())[..., : v.shape[-1]].contiguous()

    def mix(self, module: Any, state: Any, q: Tensor, sinks: Tensor | None) -> Tensor:
        return self.at.mix(state, q, sinks)

    def convolve(self, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        weights = (None if one is None else one.detach().to(self.dtype).contiguous() for one in (weight, bias))
        return self.at.mix(next(self.recurrent), aligned(x.to(self.dtype)), *weights, activation)

    def recur(self, _: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        heads = (aligned(one.to(self.dtype)) for one in (q, k, v))
        return self.at.mix(next(self.recurrent), *heads, g.float().contiguous(), beta.float().contiguous())


def _before_the_head(_: Any, args: tuple[Tensor, ...]) -> Tensor | None:
    run = interface.listener.get()
    if run.last is None:
        return None
    run.hidden.append(args[0])
    return columns(args[0], run.last)
