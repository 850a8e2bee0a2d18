"""Matrix products with a model's weights, where they lie. There is a class for each format of weights."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Quantized
from rtkernels.generation.state.blocks import in_blocks
from rtkernels.ops.layers.base import PIECE
from rtkernels.ops.layers.linear import MAX_WIDTH

in_bulk = ContextVar("in_bulk", default=False)


@contextlib.contextmanager
def bulk(is_bulk: bool) -> Iterator[None]:
    """For a long chunk of one prompt. Its shapes are its own, so it may use cuBLAS, whose sums go by the shapes."""
    before = in_bulk.set(is_bulk)
    try:
        yield
    finally:
        in_bulk.reset(before)


class Projection:
    """One or more linear layers that take the same input, such as Q, K and V. `then` is the projection that follows."""

    streamed: tuple[Tensor, ...] | None = None
    """The weights that `linear` will read, for the product before to fetch ahead."""
    exact = False
    """Whether a token's result has the same bits among any others."""

    def __call__(self, x: Tensor, then: "Projection | None" = None) -> Sequence[Tensor]:
        raise NotImplementedError

    def gated(self, x: Tensor, activation: str, then: "Projection | None" = None) -> Tensor:
        """activation(gate) * up."""
        return rkt.gated_activation(torch.cat(list(self(x)), -1), activation=activation)


class Called(Projection):
    """A module that we don't know, such as LoRA's, is called as it is."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __call__(self, x: Tensor, then: Projection | None = None) -> Sequence[Tensor]:
        return [self.module(x)]


class Separate(Projection):
    """Layers of several formats."""

    def __init__(self, parts: Sequence[Projection]) -> None:
        self.parts, self.exact = parts, all(one.exact for one in parts)

    def __call__(self, x: Tensor, then: Projection | None = None) -> Sequence[Tensor]:
        return [one for part in self.parts for one in part(x)]


class Dense(Projection):
    """16-bit weights, by `linear` where it can read them. Nothing may write them during a step."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor] | None = None) -> None:
        self.weights, self.biases = tuple(weights), biases and tuple(biases)
        self.widths = [len(weight) for weight in weights]
        self.streamed = self.weights if all(map(_streams, weights)) else None
        self.exact = weights[0].is_cuda

    def __call__(self, x: Tensor, then: Projection | None = None) -> Sequence[Tensor]:
        if in_bulk.get():
            return self._by_torch(x)
        if not self.streamed:
            return [one.unflatten(0, x.shape[:-1]) for one in in_blocks(self._by_torch, x.flatten(0, -2))]
        return _apart(self._linear(x, None, then), self.widths)

    def gated(self, x: Tensor, activation: str, then: Projection | None = None) -> Tensor:
        if not in_bulk.get():
            return self._linear(x, activation, then) if self.streamed else super().gated(x, activation)
        rows = x.flatten(0, -2)
        both = rows.new_empty(len(rows), sum(self.widths))
        for (weight, bias), half in zip(self._parts(), both.split(self.widths, 1), strict=True):
            torch.mm(rows, weight.T, out=half) if bias is None else torch.addmm(bias, rows, weight.T, out=half)
        return rkt.gated_activation(both, activation=activation).unflatten(0, x.shape[:-1])

    def _by_torch(self, x: Tensor) -> list[Tensor]:
        return [torch.nn.functional.linear(x, *one) for one in self._parts()]

    def _parts(self) -> list[tuple[Tensor, Tensor | None]]:
        return list(zip(self.weights, self.biases or [None] * len(self.weights), strict=True))

    def _linear(self, x: Tensor, activation: str | None, then: Projection | None) -> Tensor:
        weights = (_one_or_all(self.weights), _one_or_all(self.biases))
        return rkt.linear(x.contiguous(), *weights, activation=activation, **_streaming(x, then))


class Ragged(Dense):
    """One weight whose rows are no multiple of 8, as some vocabularies aren't. Its last 8 stand in for the odd ones."""

    def __init__(self, weight: Tensor) -> None:
        self.width, self.odd = len(weight), len(weight) % PIECE
        super().__init__([weight[: -self.odd], weight[-PIECE:]])

    def __call__(self, x: Tensor, then: Projection | None = None) -> Sequence[Tensor]:
        whole, last = super().__call__(x, then)
        return [torch.cat([whole, last.roll(self.odd, -1)], -1)[..., : self.width]]


class Packed(Projection):
    """fp8 or int4 weights of one format, for any number of tokens."""

    def __init__(self, weights: Sequence[Quantized], biases: Sequence[Tensor] | None) -> None:
        self.weights, self.biases, self.widths = tuple(weights), biases, [len(one.values) for one in weights]
        self.exact = weights[0].values.is_cuda
        self.streamed = tuple(one.values for one in weights) if self.exact else None

    def __call__(self, x: Tensor, then: Projection | None = None) -> Sequence[Tensor]:
        return _apart(self.gated(x, None, then), self.widths)

    def gated(self, x: Tensor, activation: str | None, then: Projection | None = None) -> Tensor:
        options = {"activation": activation, **_streaming(x, then)}
        return rkt.quantized_linear(x.contiguous(), self.weights, self.biases, **options)


def _apart(result: Tensor, widths: list[int]) -> Sequence[Tensor]:
    return result.split_with_sizes(widths, -1) if len(widths) > 1 else [result]


def _streaming(x: Tensor, then: Projection | None) -> dict[str, Any]:
    ahead = [one if one.dtype == x.dtype else one.view(x.dtype) for one in then.streamed or ()] if then else None
    return {"constant_weight": True, "next_weight": _one_or_all(ahead or None)}


def _one_or_all(tensors: Sequence[Tensor] | None) -> Any:
    return tensors[0] if tensors and len(tensors) == 1 else tensors


def _streams(weight: Tensor) -> bool:
    fits = all(length % PIECE == 0 and length <= MAX_WIDTH for length in weight.shape)
    return bool(fits and is_aligned(weight) and weight.is_cuda)


def is_aligned(weight: Tensor) -> bool:
    """On the CPU, where that doesn't matter, a weight may lie anywhere in its mapped file."""
    return bool(weight.is_contiguous() and not (weight.is_cuda and weight.data_ptr() % 16))
