"""tree_from_mask: the inverse of dense_mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import INDEX, Array, ArraySpec, Call, Operation, Shape, Step, Variant, optional
from rtkernels.dispatch.run import run
from rtkernels.ops.results import MAX_BUDGET, TREE, TREE_FIELDS, Tree, as_tree, tree_shapes
from rtkernels.ops.tree import tree_from_parents
from rtkernels.ops.tree.tree_from_parents import Options, check_max_depth
from rtkernels.reference.formats import shape_of_mask
from rtkernels.runtime.device import Device

_VARIANT = Variant("formats/tree_from_mask.cuh", f"tree_from_mask<512, 2049, {45 << 10}>", 512, 45 << 10)


class TreeFromMask(Operation):
    name = "tree_from_mask"
    inputs = {"mask": ArraySpec(("bool", "uint8")), "tokens": optional(INDEX)}
    outputs = TREE_FIELDS
    options = Options
    result = Tree
    variants = (_VARIANT,)
    status_output = list(TREE_FIELDS).index("status")

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes, columns = call.split_batch(call.mask, "N, N")
        if not 1 <= nodes == columns <= MAX_BUDGET + 1:
            raise ValueError(
                f"mask has shape {list(call.mask.shape)}; it should be [B, N, N], for N from 1 to {MAX_BUDGET + 1}"
            )
        if call.tokens is not None:
            call.tokens.expect(call.mask.shape[:-1], "a token for each node")
        return tree_shapes(call.batch_shape, nodes)

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        args = (call.mask, call.tokens, TREE(**call.outputs), call.mask.shape[-1], options.max_depth)
        return [Step(_VARIANT, call.batch, args)]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        try:
            tree_from_parents.OPERATION.check_values((arrays[1], *shape_of_mask(arrays[0])), options)
        except ValueError as error:
            raise ValueError(f"mask is no tree's. Taking each row's last earlier node as its parent, {error}") from None

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        mask, tokens = arrays
        tokens = np.zeros(mask.shape[:-1], np.int32) if tokens is None else tokens
        return tree_from_parents.OPERATION.reference((tokens, *shape_of_mask(mask)), options)


OPERATION = TreeFromMask()


def tree_from_mask(
    mask: Any,
    *,
    tokens: Any = None,
    max_depth: int | None = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Tree:
    """The Tree whose `dense_mask` is `mask`, bool or uint8 [B, N, N] or [N, N]. `tokens` [B, N] default to 0.

    A node's parent is the last earlier node that it sees, and the rest of its row isn't read. Nodes that don't see
    themselves are unused, and come last; the root is always in use. `max_depth` is as for `tree_from_parents`.
    """
    depth = check_max_depth(max_depth, (shape_of("mask", mask) or (1,))[-1])
    return as_tree(run(OPERATION, (mask, tokens), Options(depth), out, stream, device), depth, out)
