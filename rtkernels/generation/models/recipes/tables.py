"""The tables from exact classes to our layers, and looking a module up in them.

A recipe stands in for a class's `forward`, so it serves only a module that runs exactly that. A norm, an MLP or a
projection with no recipe, or whose recipe returns None, is called as it is. Anything larger with none leaves the model
on the general path. Classes go by name, as importing them all would take seconds.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from rtkernels.generation.models.alterations import alteration, name_of
from rtkernels.generation.models.anatomy import Anatomy
from rtkernels.generation.models.layers import CalledMlp, CalledNorm, Layer, Norm, Part, Router, Sublayer
from rtkernels.generation.models.projections import Called, Projection, Separate
from rtkernels.generation.models.rope import AngleTables, Frequencies
from rtkernels.generation.models.shadow import shadow_of
from rtkernels.generation.state.passes import Pass

Recipe = TypeVar("Recipe")
Family = dict[str, Any]
"""By a class's name after its prefix: its table, and its recipe."""


class NoRecipeError(Exception):
    """The message says which module has none."""


class Wiring:
    """Where a stack's mixers find their states and their angles. Recipes ask in the order of the layers."""

    def __init__(self, anatomy: Anatomy, rotary: Any) -> None:
        self.layers: list[Any] = list(anatomy.layers)
        """A recipe may put another kind of state in the place of keys and values."""
        self.sources, self.recurrent = iter(anatomy.sources), itertools.count(len(anatomy.layers), 2)
        """Each of the latter is a convolution's place, and the next its recurrence's."""
        self._rotary, self._tables = shadow_of(rotary), dict[str | None, AngleTables]()
        self._frequencies = Frequencies(self._rotary)

    def angles(self, kind: str | None = None) -> AngleTables:
        return self._tables.setdefault(kind, AngleTables(self._rotary, kind))

    def start(self, length: int, positions: int, long: bool) -> None:
        self._frequencies.choose(long)
        for table in self._tables.values():
            table.fill(length, positions)


class Embedding(Part, Protocol):
    def __call__(self, tokens: Tensor, at: Pass) -> Tensor:
        """[B, n, hidden], which may be overwritten."""


class Decoder(NamedTuple):
    embedding: Embedding
    layers: list[Layer]
    norm: Norm
    head: Projection
    wiring: Wiring

    @property
    def exact(self) -> bool:
        parts = [self.embedding, self.norm, self.head, *(part for layer in self.layers for part in layer if part)]
        return all(one.exact for one in parts)


PROJECTIONS: dict[str, Callable[..., Projection | None]] = {}
NORMS: dict[str, Callable[[Any], Norm | None]] = {}
MLPS: dict[str, Callable[[Any], Sublayer | None]] = {}
MIXERS: dict[str, Callable[[Any, Wiring], Sublayer]] = {}
ROUTERS: dict[str, Callable[[Any], Router]] = {}
LAYERS: dict[str, Callable[[Any, Wiring], Layer]] = {}
STACKS: dict[str, Callable[[Any, Projection, Anatomy], Decoder]] = {}
KNOWN = dict.fromkeys(map(name_of, (torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Dropout)), True)
"""Those that need no recipe of their own: a model around its stack and head, and parts of other recipes."""


def register(folder: str, prefix: str, classes: Family) -> None:
    """For transformers' classes in that folder."""
    for name, (table, recipe) in classes.items():
        table[f"transformers.models.{folder}.modeling_{folder}.{prefix}{name}"] = recipe


def recipe_for(table: Mapping[str, Recipe], module: Any) -> Recipe | None:
    name = name_of(type(module))
    return table[name] if name in table and not alteration(module) else None


def required(table: Mapping[str, Recipe], module: Any) -> Recipe:
    if (recipe := recipe_for(table, module)) is None:
        name, is_listed = type(module).__name__, name_of(type(module)) in table
        raise NoRecipeError(f"a {name} {alteration(module)}" if is_listed else f"{name} has no recipe")
    return recipe


def projection_of(*modules: Any) -> Projection:
    formats = {recipe_for(PROJECTIONS, module) for module in modules}
    if len(formats) == 1 and (build := formats.pop()) and (together := build(*modules)):
        return together
    if not modules[1:]:
        return Called(modules[0])
    runs = [[*run] for _, run in itertools.groupby(modules, lambda one: recipe_for(PROJECTIONS, one))]
    return Separate([projection_of(*run) for run in runs] if runs[1:] else [*map(projection_of, modules)])


def norm_of(module: Any) -> Norm:
    return ((build := recipe_for(NORMS, module)) and build(module)) or CalledNorm(module)


def mlp_of(module: Any) -> Sublayer:
    if hasattr(module, "experts"):  # whose own code may wait for the GPU
        required(MLPS, module)
    return ((build := recipe_for(MLPS, module)) and build(module)) or CalledMlp(module)


def mixer_of(module: Any, wiring: Wiring) -> Sublayer:
    return required(MIXERS, module)(module, wiring)


def are_plain(*tensors: Any) -> bool:
    return all(type(one) is torch.nn.Parameter and one.dtype == tensors[0].dtype for one in tensors)
