"""tree_from_parents: a Tree of any shape, such as EAGLE's, Medusa's or a chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    COUNT,
    INDEX,
    Array,
    Call,
    Operand,
    Operation,
    Shape,
    Step,
    Variant,
    integer,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH, TREE, TREE_FIELDS, Tree, as_tree, tree_shapes
from rtkernels.reference import tree as reference
from rtkernels.runtime.device import Device

_VARIANT = Variant("tree/tree_from_parents.cuh", f"tree_from_parents<512, 2049, {45 << 10}>", 512, 45 << 10)


class Options(NamedTuple):
    max_depth: int


class TreeFromParents(Operation):
    name = "tree_from_parents"
    inputs = {"tokens": INDEX, "parents": INDEX, "sizes": COUNT}
    outputs = TREE_FIELDS
    options = Options
    result = Tree
    variants = (_VARIANT,)
    status_output = list(TREE_FIELDS).index("status")

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes = check_tree_shapes(call, call.tokens, call.parents, call.sizes)
        return tree_shapes(call.batch_shape, nodes)

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        args = (call.tokens, call.parents, call.sizes, TREE(**call.outputs), call.tokens.shape[-1], options.max_depth)
        return [Step(_VARIANT, call.batch, args)]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        (_, parents, sizes), max_depth = arrays, options.max_depth
        used = check_tree_values("parents", parents, "sizes", sizes)
        above = np.where(used, parents, -1)
        ancestors = above
        for _ in range(max_depth):
            ancestors = np.take_along_axis(above, np.maximum(ancestors, 0), -1)
        refuse_where("parents", parents, ancestors >= 0, f"that makes the node deeper than max_depth = {max_depth}")

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        return reference.tree_from_parents(*arrays)


def check_tree_shapes(call: Call, tokens: Operand, parents: Operand, sizes: Operand) -> int:
    """Takes the call's batch from `tokens`, and returns N."""
    (nodes,) = call.split_batch(tokens, "N")
    if not 1 <= nodes <= MAX_BUDGET + 1:
        raise ValueError(f"{tokens.name} has N = {nodes} nodes; it should have from 1 to {MAX_BUDGET + 1}")
    parents.expect(tokens.shape, f"like {tokens.name}")
    call.expect_per_request(sizes)
    return nodes


def check_tree_values(parents_name: str, parents: Array, sizes_name: str, sizes: Array, least: int = 1) -> Array:
    """Returns which nodes are in use."""
    node = np.arange(parents.shape[-1])
    refuse_where(
        sizes_name, sizes, (sizes < least) | (sizes > len(node)), f"it should be from {least} to N = {len(node)}"
    )
    used: Array = np.broadcast_to(node < sizes.reshape(-1, 1), (parents.size // len(node), len(node))).reshape(
        parents.shape
    )
    refuse_where(parents_name, parents, (node == 0) & (parents != -1), "the root's parent should be -1")
    wrong = used & (node > 0) & ((parents < 0) | (parents >= node))
    refuse_where(
        parents_name,
        parents,
        wrong,
        f"it should be an earlier node. If this one is padding, {sizes_name} should leave it out",
    )
    return used


def check_max_depth(max_depth: int | None, nodes: int) -> int:
    return min(max(nodes - 1, 0), MAX_DEPTH) if max_depth is None else integer("max_depth", max_depth, 0, MAX_DEPTH)


OPERATION = TreeFromParents()


def tree_from_parents(
    tokens: Any,
    parents: Any,
    *,
    sizes: Any = None,
    max_depth: int | None = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Tree:
    """The Tree with these `tokens` and `parents`, int32 or int64 [B, N] or [N]. The root's parent is -1.

    Scores are 0. `sizes` [B] says how many nodes are in use.
    No node may be deeper than `max_depth`, by default min(N - 1, 64).
    """
    nodes = (shape_of("tokens", tokens) or (1,))[-1]
    depth = check_max_depth(max_depth, nodes)
    inputs = (tokens, parents, nodes if sizes is None else sizes)
    arrays = run(OPERATION, inputs, Options(depth), out, stream, device)
    return as_tree(arrays, depth, out)
