"""The block-diffusion drafter: one pass of a small model scores a whole block, and the best paths make the tree."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.generation.drafters.dflash_checkpoint import DFlashConfig, Name, read_config, read_weights
from rtkernels.generation.drafters.dflash_network import Network, Places
from rtkernels.generation.drafters.protocol import Requests, TargetOutput
from rtkernels.torch.drafts import draft_temperature


class DFlashDrafter:
    """Drafts for the loaded transformers `model` with a DFlash or DFlash 2 checkpoint.

    `checkpoint` is a name on the hub or a folder; or the contents of a config.json, with the state dict as `weights`.
    The weights are copied to the model's device and type. One that doesn't fit the model raises ValueError. A drafter
    holds the cache of the text being generated, so it serves one Generator at a time.
    """

    def __init__(
        self, checkpoint: Name | Mapping[str, Any], model: Any, *, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        config = DFlashConfig(checkpoint if isinstance(checkpoint, Mapping) else read_config(checkpoint))
        config.check_fit(model)
        if weights is None:
            if isinstance(checkpoint, Mapping):
                raise TypeError("checkpoint is a config, so weights should be its state dict")
            weights = read_weights(checkpoint)
        self.max_depth, self.target_layers = config.block_size - 1, config.target_layers
        with torch.inference_mode(False):
            self._network = Network(config, config.checked_weights(weights), model)
        self._config, self._pages, self._page_size, self._max_length = config, 0, 0, 0
        self._memory: list[Tensor] = []

    def reserve(self, pages: int, page_size: int, max_length: int) -> object:
        """The cache never shrinks. Whoever captures a graph keeps the result, which is the memory that it uses."""
        if page_size != self._page_size or pages > self._pages or max_length > self._max_length:
            pages, max_length = max(pages, self._pages), max(max_length, self._max_length)
            self._memory = self._network.allocate(pages, page_size, max_length + self._config.block_size)
            self._pages, self._page_size, self._max_length = pages, page_size, max_length
        return self._memory

    def read_prompt(self, requests: Requests, start: int, output: TargetOutput) -> None:
        assert output.hidden_states is not None
        starts = torch.full_like(requests.lengths, start)
        self._network.store_context(output.hidden_states, self._places(requests, starts, output.hidden_states.shape[1]))

    def draft(self, requests: Requests, budget: int) -> Tree:
        roots, hidden, logits = self.predict(requests)
        temperature = draft_temperature(requests.temperature)
        if self._network.selector is None:
            return rkt.build_tree_from_logits(logits, budget, root_tokens=roots, temperature=temperature)
        log_probs, tokens = self._network.selector.pairs(hidden, logits, roots, temperature)
        return rkt.build_tree_from_pairs(log_probs, tokens, budget, root_tokens=roots)

    def learn(self, requests: Requests, tree: Tree, output: TargetOutput, accepted: Accepted) -> None:
        """The accepted nodes join the context, where they overwrite the block's own keys and values."""
        assert output.hidden_states is not None
        path = accepted.path[:, : output.hidden_states.shape[1]]
        states = output.hidden_states.take_along_dim(path.clamp(min=0).long()[..., None], 1)
        positions, slots = self._places(requests, requests.lengths, path.shape[1])
        self._network.store_context(states, Places(positions, slots.masked_fill(path < 0, -1)))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def predict(self, requests: Requests) -> tuple[Tensor, Tensor, Tensor]:
        """Each request's newest token, int32 [B], and for the positions after it the drafter's hidden states
        [B, max_depth, hidden] and logits [B, max_depth, V]."""
        config, newest = self._config, requests.lengths.clamp(0, requests.tokens.shape[1] - 1).long()
        roots = requests.tokens.gather(1, newest[:, None]).clamp(0, config.qwen3.vocab_size - 1)
        block = torch.nn.functional.pad(roots, (0, self.max_depth), value=config.mask_token)
        places = self._places(requests, requests.lengths, config.block_size)
        hidden = self._network.hidden_states(block, places, requests.block_table, requests.lengths)[:, 1:].contiguous()
        return roots[:, 0], hidden, self._network.logits(hidden)

    def _places(self, requests: Requests, starts: Tensor, count: int) -> Places:
        """Those of `count` tokens from `starts` [B] on. A request that has ended stores nothing."""
        table, size = requests.block_table, self._page_size
        assert table is not None
        positions = starts.clamp(min=0)[:, None] + torch.arange(count, device=starts.device)
        columns = positions // size
        pages = table.gather(1, columns.clamp(max=table.shape[1] - 1))
        stored = (requests.lengths >= 0)[:, None] & (columns < table.shape[1]) & (pages >= 0)
        return Places(positions, torch.where(stored, pages * size + positions % size, -1))
