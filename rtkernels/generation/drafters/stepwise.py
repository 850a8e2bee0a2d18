"""Drafters that take a pass for each token, as EAGLE-3 and multi-token prediction do. Their tree grows level by level.

One layer takes a token and the *features* of the token before it, and gives its own features and the next logits. In
the text, features come from the target; in a tree, from the parent's pass. So the layer's cache lags by one: place i
holds token i + 1, and the features of token i.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.dispatch.operation import integer
from rtkernels.generation.drafters.protocol import Requests, TargetOutput
from rtkernels.generation.drafters.trained import TrainedDrafter
from rtkernels.generation.drafters.trees import lone_roots
from rtkernels.generation.models.layers import Layer, Norm
from rtkernels.generation.state.memory import Row
from rtkernels.generation.state.passes import TreePass
from rtkernels.ops.results import MAX_DEPTH
from rtkernels.torch.drafts import draft_temperature

LEVELS = 6

_CHILDREN = 16


class StepwiseDrafter(TrainedDrafter):
    _layer: Layer
    _norm: Norm
    _feeds_normed: bool
    """Whether a node's features are taken after that last norm."""

    def __init__(self, model: Any, levels: int) -> None:
        self.levels = integer("levels", levels, 1, MAX_DEPTH)
        self._width = model.get_input_embeddings().weight.shape[1]
        self.fit(model)

    @property
    def weight_bytes(self) -> int:
        return self.levels * super().weight_bytes

    def read_prompt(self, requests: Requests, start: int, output: TargetOutput) -> None:
        assert output.hidden_states is not None
        tokens = requests.tokens[:, start : start + output.hidden_states.shape[1]]
        starts, counts = torch.full_like(requests.lengths, start), (requests.lengths - start).clamp(0, tokens.shape[1])
        self._remember(requests, starts, counts, tokens, output.hidden_states, opens=start == 0)

    def propose(self, requests: Requests, budget: int) -> Tree:
        """Each pass runs the whole tree so far, which costs little more than its deepest nodes would."""
        tree, count, vocabulary = lone_roots(requests, budget), budget + 1, self._vocabulary.for_texts(requests)
        features = self._waiting(requests, requests.lengths)[:, None].repeat(1, count, 1)
        cached, temperature = requests.lengths.clamp(min=0) - 1, draft_temperature(requests.temperature)
        firsts = torch.arange(0, 2 * count * len(cached), 2 * count, dtype=torch.int32, device=cached.device)[:, None]
        for level in range(levels := min(self.levels, budget)):
            at = TreePass(self._states, {None: requests.block_table}, cached, tree)
            hidden, own_features = self._run(vocabulary.embed(tree.tokens), features, at)
            logits = vocabulary.logits(hidden)
            children = min(_CHILDREN, budget, logits.shape[-1])
            log_probs, columns = rkt.topk_log_probs(logits, children, temperature=temperature)
            tree, sources = rkt.grow_tree(tree, log_probs, vocabulary.tokens(columns), level)
            if level + 1 < levels:
                features = embedding(sources + firsts, torch.cat([features, own_features], 1).flatten(0, 1))
        return tree

    def learn(self, requests: Requests, tree: Tree, output: TargetOutput, accepted: Accepted) -> None:
        assert output.hidden_states is not None
        path = accepted.path[:, : tree.tokens.shape[1]].clamp(min=0).long()
        states = output.hidden_states.take_along_dim(path[..., None], 1)
        self._remember(requests, requests.lengths, accepted.counts, tree.tokens.gather(1, path), states, opens=False)

    def _features(self, target_states: Tensor) -> Tensor:
        raise NotImplementedError

    def _inputs(self, embeddings: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """The mixer's input, and the residual stream, which may be overwritten."""
        raise NotImplementedError

    def _run(self, embeddings: Tensor, features: Tensor, at: TreePass) -> tuple[Tensor, Tensor]:
        """What the head takes, and the nodes' own features."""
        (x, residual), layer = self._inputs(embeddings, features), self._layer
        x = layer.mlp_norm(layer.mixer(x, at, layer.mlp.first), residual)
        hidden = self._norm(layer.mlp(x, at, None), residual)
        return hidden, hidden if self._feeds_normed else residual

    def _remember(
        self, requests: Requests, starts: Tensor, counts: Tensor, tokens: Tensor, target_states: Tensor, opens: bool
    ) -> None:
        """Cache `counts` tokens of each text, from `starts` on. One layer's keys and values need no attention."""
        features, ends = self._features(target_states.to(self._place[1])), starts + counts
        before = torch.cat([self._waiting(requests, starts)[:, None], features[:, :-1]], 1)
        x, _ = self._inputs(self._vocabulary.embed(tokens[:, opens:]), before[:, opens:])  # none precede a first token
        at = self._pass(requests, torch.where(counts > 0, starts - 1 + opens, -1), x.shape[1])
        at.slots[None].masked_fill_(at.positions >= ends[:, None] - 1, -1)
        self._layer.mixer.store(x, at)  # type: ignore[attr-defined]

        last = features.take_along_dim((counts - 1).clamp(min=0).long()[:, None, None], 1)[:, 0]
        halves = self._halves()
        rows = pad(last, (0, 2 * halves[0][0].numel() - self._width)).unflatten(1, (2, -1, self._page_size))
        rkt.store_kv(rows[:, 0], rows[:, 1], self._page_of(requests, ends.where(counts > 0, 0)), *halves)

    def _waiting(self, requests: Requests, lengths: Tensor) -> Tensor:
        """The features of the token before `lengths`. They wait for the next token in its page, as rows get moved."""
        pages = self._page_of(requests, lengths)
        features = torch.cat([half[pages.clamp(min=0)].flatten(1) for half in self._halves()], 1)
        return features[:, : self._width].where(pages[:, None] >= 0, 0)

    def _page_of(self, requests: Requests, lengths: Tensor) -> Tensor:
        assert requests.block_table is not None
        columns = ((lengths.long() - 1) // self._page_size).clamp(0, requests.block_table.shape[1] - 1)
        return requests.block_table.gather(1, columns[:, None])[:, 0].where(lengths > 0, -1)

    def _rows(self) -> list[Row]:
        return [*super()._rows(), *[Row((-(-self._width // (2 * self._page_size)),), self._place[1])] * 2]

    def _halves(self) -> list[Tensor]:
        """A page's waiting features, as the keys and values of a cache whose pages hold one token."""
        return [one.view(len(one), 1, -1, self._page_size) for one in self._pages.arrays[-2:]]
