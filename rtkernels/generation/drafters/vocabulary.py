"""A trained drafter's two ends: from tokens to embeddings, and from hidden states to logits."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding

from rtkernels.generation.drafters.config import EMBEDDING, HEAD, OFFSETS
from rtkernels.generation.drafters.protocol import Requests
from rtkernels.generation.models.projections import Dense, Projection
from rtkernels.generation.models.recipes import projection_of

_RECENT = 512


class Vocabulary:
    """The drafter's `own` weights where it has them, and else the model's. A *column* is a place among the logits."""

    def __init__(self, model: Any, own: Mapping[str, Tensor]) -> None:
        self._embedding, head = own.get(EMBEDDING, model.get_input_embeddings().weight), model.get_output_embeddings()
        self._head: Projection = Dense([own[HEAD]]) if HEAD in own else projection_of(head)
        offsets = own.get(OFFSETS)
        self._tokens = None if offsets is None else (offsets + torch.arange(len(offsets), device=offsets.device)).int()
        self.head_bytes = sum(one.nbytes for one in ([own[HEAD]] if HEAD in own else head.parameters()))

    def for_texts(self, requests: Requests) -> Self:
        return self

    def embed(self, tokens: Tensor) -> Tensor:
        return embedding(tokens.clamp(0, len(self._embedding) - 1), self._embedding.detach())

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[0]

    def tokens(self, columns: Tensor) -> Tensor:
        if self._tokens is None:
            return columns
        return self._tokens.index_select(0, columns.flatten().clamp(0, len(self._tokens) - 1)).view(columns.shape)


class ReducedVocabulary(Vocabulary):
    """The model's first `size` tokens, which a BPE tokenizer has made the commonest, and each text's latest."""

    _columns: Tensor
    """[B, columns]: each one's token."""
    _rows: Tensor
    _repeats: Tensor

    def __init__(self, model: Any, size: int) -> None:
        super().__init__(model, {HEAD: model.get_output_embeddings().weight.detach()[:size]})
        self._whole, self._size = model.get_output_embeddings().weight.detach(), size

    def for_texts(self, requests: Requests) -> Self:
        places = requests.lengths[:, None].long() - torch.arange(_RECENT, device=self._whole.device)
        latest = requests.tokens.gather(1, places.clamp(0, requests.tokens.shape[1] - 1))
        own, recent = copy.copy(self), latest.clamp(0, len(self._whole) - 1).sort().values
        has_a_column = recent < self._size
        has_a_column[:, 1:] |= recent[:, 1:] == recent[:, :-1]
        first = torch.arange(self._size, dtype=recent.dtype, device=recent.device).expand(len(recent), -1)
        own._columns = torch.cat([first, recent], 1)
        own._rows, own._repeats = embedding(recent, self._whole), has_a_column[:, None]
        return own

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.cat([super().logits(hidden), (hidden @ self._rows.mT).masked_fill_(self._repeats, -torch.inf)], -1)

    def tokens(self, columns: Tensor) -> Tensor:
        return self._columns.gather(1, columns.flatten(1).clamp(0, self._size + _RECENT - 1).long()).view_as(columns)
