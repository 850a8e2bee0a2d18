"""How attention's work is divided among the SMs. cuda_src/attention/schedule.cuh is the other half."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    COUNT,
    MAX_BATCH,
    Array,
    ArraySpec,
    Call,
    Operation,
    Shape,
    Step,
    Variant,
    integer,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import INDICES, Filled, Struct
from rtkernels.ops.results import MAX_BUDGET, Tree, require_tree
from rtkernels.runtime.device import Device

MAX_LATENT_HEADS, MAX_GROUPED_HEADS = 128, 1024
MAX_TOKENS = 1 << 30
MAX_PARTS = 255
"""A plan has room for this many, so that its shape is the same on every GPU."""

_LATENT, _GROUPED = (
    Variant("attention/plan_attention.cuh", f"plan_attention<rtkernels::attention::{tiling}>", 32)
    for tiling in ("Latent", "Grouped")
)
_GOOD_ENOUGH = 0.95
_BATCH = Struct(
    "attention/schedule.cuh",
    "Batch<Grouped>",
    prefix_lens=INDICES,
    sizes=INDICES,
    **dict.fromkeys(
        ("requests", "nodes", "group", "capacity", "band", "units_a_request", "parts", "kv_heads"), "int32"
    ),
)


class Heads(NamedTuple):
    """A layer's heads, which decide its tiling: one of cuda_src/attention/tilings.cuh."""

    query: int
    kv: int | None
    """None for MLA."""

    @property
    def group(self) -> int:
        return self.query // (self.kv or 1)

    @property
    def tile_rows(self) -> int:
        return 64 if self.kv is None else 128

    def __str__(self) -> str:
        return f"{self.query} heads " + ("of MLA" if self.kv is None else f"with kv_heads={self.kv}")


class Purpose(NamedTuple):
    """What a plan is for."""

    tree_shape: Shape
    """That of the tree's tokens."""
    heads: int
    kv_heads: int | None

    def __str__(self) -> str:
        return f"trees of shape {list(self.tree_shape)} and {Heads(self.heads, self.kv_heads)}"


@dataclass(frozen=True)
class Grid:
    """`parts` teams of `band` blocks. A request's row tiles make `units` bands."""

    band: int
    units: int
    parts: int

    @classmethod
    def choose(cls, requests: int, nodes: int, heads: Heads, device: Device) -> "Grid":
        """The widest band that keeps nearly all SMs busy: each band reads its tokens from DRAM once."""
        each, kv_heads = -(-nodes * heads.group // heads.tile_rows), heads.kv or 1
        tiles, sms = each * kv_heads, min(device.sm_count, MAX_PARTS)
        # KV heads share no bytes, only DRAM pages. A wider band would just have more idle blocks when trees are small.
        widest = min(each * max(kv_heads // each, 1), sms)
        grids = [cls(band, -(-tiles // band), sms // band) for band in range(widest, 0, -1)]
        grid = next(grid for grid in grids if tiles * grid.parts >= _GOOD_ENOUGH * grid.units * sms)
        # Requests of like length are then cut at their ends, or into equal pieces, which leaves less to merge.
        units = requests * grid.units
        fewer = range(grid.parts, math.ceil(_GOOD_ENOUGH * grid.units * sms / tiles) - 1, -1)
        return cls(grid.band, grid.units, next((n for n in fewer if n % units == 0 or units % n == 0), grid.parts))

    def batch(self, call: Call, nodes: int, heads: Heads, capacity: int) -> Filled:
        return _BATCH(
            prefix_lens=call.prefix_lens,
            sizes=call.sizes,
            requests=call.batch,
            nodes=nodes,
            group=heads.group,
            capacity=min(capacity, MAX_TOKENS),
            band=self.band,
            units_a_request=self.units,
            parts=self.parts,
            kv_heads=heads.kv or 1,
        )


@dataclass(frozen=True, eq=False)
class AttentionPlan:
    """What `plan_attention` returns. It is opaque: pass it as `plan=`, or as `out=` to plan again."""

    _cuts: Any
    _made_for: Purpose

    def __repr__(self) -> str:
        return f"<AttentionPlan for {self._made_for}>"


class PlanAttention(Operation):
    name = "plan_attention"
    inputs = {"prefix_lens": COUNT, "tree.sizes": COUNT}
    outputs = {"plan": ArraySpec(("int32",), batched=False)}
    options = Purpose
    variants = (_LATENT, _GROUPED)

    def output_shapes(self, call: Call, options: Purpose) -> Sequence[Shape]:
        shape = options.tree_shape
        if (
            len(shape) not in (1, 2)
            or not 1 <= shape[-1] <= MAX_BUDGET + 1
            or (len(shape) == 2 and shape[0] > MAX_BATCH)
        ):
            raise ValueError(f"tree.tokens has shape {list(shape)}; it should be [B, N], within the library's limits")
        call.batch_shape = shape[:-1]
        call.expect_per_request(call.prefix_lens, call.sizes)
        return [(MAX_PARTS + 1, 2)]

    def steps(self, call: Call, options: Purpose, device: Device) -> Sequence[Step]:
        nodes, heads = options.tree_shape[-1], Heads(options.heads, options.kv_heads)
        grid = Grid.choose(call.batch, nodes, heads, device)
        variant = _LATENT if heads.kv is None else _GROUPED
        return [Step(variant, grid.parts + 1, (grid.batch(call, nodes, heads, MAX_TOKENS), call.outputs["plan"]))]

    def reference(self, arrays: Sequence[Array], options: Purpose) -> Sequence[Array]:
        return [np.zeros((MAX_PARTS + 1, 2), np.int32)]  # the CPU divides nothing


OPERATION = PlanAttention()


def plan_attention(
    prefix_lens: Any,
    tree: Tree,
    heads: int,
    *,
    kv_heads: int | None = None,
    out: AttentionPlan | None = None,
    stream: Any = None,
    device: Any = None,
) -> AttentionPlan:
    """Divide a step's attention among the SMs, once for all layers with this many query `heads`.

    The plan is for `tree_attention` if `kv_heads` is given, and else for `tree_mla_attention`. One made for other
    lengths still gives right results, only more slowly.
    """
    require_tree(tree)
    made_for = Purpose(tuple(shape_of("tree.tokens", tree.tokens)), *_check_heads(heads, kv_heads))
    cuts = None if out is None else (cuts_of("out", out, made_for),)
    (found,) = run(OPERATION, (prefix_lens, tree.sizes), made_for, cuts, stream, device)
    return AttentionPlan(found, made_for) if out is None else out


def _check_heads(heads: Any, kv_heads: Any) -> Heads:
    if kv_heads is None:
        return Heads(integer("heads", heads, 1, MAX_LATENT_HEADS), None)
    heads, kv_heads = integer("heads", heads, 1, MAX_GROUPED_HEADS), integer("kv_heads", kv_heads, 1, MAX_GROUPED_HEADS)
    if heads % kv_heads:
        raise ValueError(f"kv_heads is {kv_heads}; it should divide the {heads} heads")
    return Heads(heads, kv_heads)


def cuts_of(name: str, plan: Any, needed_for: Purpose) -> Any:
    if not isinstance(plan, AttentionPlan):
        raise TypeError(f"{name} is a {type(plan).__name__}; it should be a result of plan_attention")
    if plan._made_for != needed_for:
        raise ValueError(f"{name} is {plan!r}; this call has {needed_for}")
    return plan._cuts
