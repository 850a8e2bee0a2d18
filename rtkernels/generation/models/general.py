"""The general path: the model's own layers, with our attention."""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels.generation.cache import Pass
from rtkernels.generation.models.anatomy import Anatomy, refusal, rope_settings
from rtkernels.generation.models.interface import attending_with, swapped


class GeneralTarget:
    path = "general"

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        self.model, self.anatomy, self.head = model, anatomy, model.get_output_embeddings()
        changes = any(
            rope.get("rope_type") in ("dynamic", "longrope") for rope in rope_settings(model.config.get_text_config())
        )
        self.changing_ropes = [one for one in model.modules() if changes and hasattr(one, "original_inv_freq")]

    def reserve(self, positions: int) -> None:
        pass

    def hidden_states(self, tokens: Tensor, attention: Pass) -> Tensor:
        """The head is given only the last token's, so a prompt's logits are never all made."""
        taken = []

        def take(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            taken.append(args[0])
            return args[0][:, -1:]

        with self.head.register_forward_pre_hook(take):
            self._call(tokens, attention)
        if len(taken) != 1 or taken[0].shape[:2] != tokens.shape:
            raise refusal(self.model, "its logits don't come from one call of its output embeddings")
        return taken[0]

    def logits(self, tokens: Tensor, attention: Pass) -> Tensor:
        """The model's own, since many scale or cap what their head gives."""
        return self._call(tokens, attention).logits

    def _call(self, tokens: Tensor, attention: Pass) -> Any:
        # Nodes beyond the model's last position are never accepted, but a table of positions has no row for them.
        positions = attention.positions.clamp(max=self.anatomy.max_length - 1).long()
        wanted = attention.layer_outputs
        with self._attending(attention), contextlib.ExitStack() as stack:
            for rope in self.changing_ropes:  # within max_length they don't change, and asking would wait for the GPU
                stack.enter_context(swapped(rope, "rope_type", "default"))
                stack.enter_context(swapped(rope, "inv_freq", rope.original_inv_freq.to(rope.inv_freq.device)))
            output = self.model(
                input_ids=tokens.long(),
                attention_mask=torch.ones_like(tokens),  # with none, some models wait for the GPU to look for padding
                position_ids=positions,
                use_cache=False,
                output_hidden_states=bool(wanted),
            )
        wanted |= {index: output.hidden_states[index + 1] for index in wanted}
        return output

    def _attending(self, attention: Pass) -> contextlib.AbstractContextManager[None]:
        cache, indices = attention.cache, itertools.count()

        def attend(
            _: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, s_aux: Tensor | None = None, **__: Any
        ) -> Tensor:
            index, value_size = next(indices), v.shape[-1]
            q, k, v = (self._rows(heads, cache.layers[index].head_size) for heads in (q, k, v))
            rkt.store_kv(k, v, attention.slots, cache.keys[index], cache.values[index])
            return attention.attend(index, q, None if s_aux is None else s_aux.float())[..., :value_size].contiguous()

        return attending_with(self.model, attend)

    def _rows(self, heads: Tensor, head_size: int) -> Tensor:
        """[B, H, n, D] as our kernels take it: [B, n, H, head_size], in aligned rows."""
        rows = heads.transpose(1, 2).to(self.anatomy.dtype)
        if rows.shape[-1] < head_size:
            rows = torch.nn.functional.pad(rows, (0, head_size - rows.shape[-1]))
        *outer, last = rows.stride()
        aligned = last == 1 and not any(step % 8 for step in (*outer, rows.storage_offset()))
        return rows if aligned else rows.clone(memory_format=torch.contiguous_format)
