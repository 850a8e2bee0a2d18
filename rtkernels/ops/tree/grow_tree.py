"""grow_tree: one more level, for a drafter that takes a pass for each, as EAGLE does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import (
    COUNT,
    FLOAT32,
    INDEX,
    INT32,
    Array,
    Call,
    Operation,
    Shape,
    Step,
    Variant,
    integer,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.ops.results import MAX_DEPTH, TREE, TREE_FIELDS, Tree, as_tree, require_tree, tree_shapes
from rtkernels.ops.tree.tree_from_parents import check_tree_shapes, check_tree_values
from rtkernels.reference import tree as reference
from rtkernels.runtime.device import Device

MAX_CHILDREN = 64

_FILE, _PACK = "tree/grow_tree.cuh", 8
_VARIANT = Variant(_FILE, f"grow_tree<512, 2049, {45 << 10}, {98 << 10}>", 512, 98 << 10)
_GROWTH = Struct(
    _FILE,
    "Growth",
    **dict.fromkeys(("tokens", "parents", "depths", "scores", "log_probs"), ARRAY),
    **dict.fromkeys(("sizes", "token_ids"), INDICES),
    **dict.fromkeys(("keys", "sources"), ARRAY),
    **dict.fromkeys(("nodes", "k", "depth", "max_depth"), "int32"),
)


class Options(NamedTuple):
    depth: int
    max_depth: int


class GrowTree(Operation):
    name = "grow_tree"
    inputs = {
        **{f"tree.{name}": TREE_FIELDS[name] for name in ("tokens", "parents", "depths", "scores")},
        "tree.sizes": COUNT,
        "log_probs": FLOAT32,
        "token_ids": INDEX,
    }
    outputs = TREE_FIELDS | {"sources": INT32}
    options = Options
    variants = (_VARIANT,)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes, shape = check_tree_shapes(call, call.tokens, call.parents, call.sizes), call.log_probs.shape
        for one in (call.depths, call.scores):
            one.expect(call.tokens.shape, "like tree.tokens")
        if shape[:-1] != call.tokens.shape or not 1 <= shape[-1] <= MAX_CHILDREN:
            raise ValueError(
                f"log_probs has shape {list(shape)}; it should have 1 to {MAX_CHILDREN} values for each of the tree's "
                f"{list(call.tokens.shape)} nodes"
            )
        call.token_ids.expect(shape, "like log_probs")
        return [*tree_shapes(call.batch_shape, nodes), call.tokens.shape]

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        nodes, k = call.log_probs.shape[-2:]
        growth = _GROWTH(
            **{one.name.removeprefix("tree."): one for one in call.inputs},
            keys=call.scratch((call.batch, -(-nodes * (k + 1) // _PACK) * _PACK), "uint32"),
            sources=call.outputs["sources"],
            nodes=nodes,
            k=k,
            **options._asdict(),
        )
        return [Step(_VARIANT, call.batch, (growth, TREE(**{name: call.outputs[name] for name in TREE_FIELDS})))]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        _, parents, _, scores, sizes, *_ = arrays
        used = check_tree_values("tree.parents", parents, "tree.sizes", sizes)
        above = np.take_along_axis(scores, np.where(used, parents, 0).clip(0), -1)
        refuse_where("tree.scores", scores, used & ~(scores <= above), "it should be at most its parent's")

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        tokens, parents, depths, scores, sizes, log_probs, token_ids = arrays
        return reference.grow_tree(tokens, parents, depths == options.depth, scores, sizes, log_probs, token_ids)


OPERATION = GrowTree()


def grow_tree(
    tree: Tree,
    log_probs: Any,
    token_ids: Any,
    depth: int,
    *,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
    device: Any = None,
) -> tuple[Tree, Any]:
    """The N likeliest of a tree's N nodes, and of the children that its nodes of this `depth` offer.

    `log_probs`, float32, and `token_ids` are [B, N, K], with K up to 64. A child's score is its parent's plus its
    log-prob, which counts as 0 if it is positive. -inf or NaN is no child, so pad with that. The nodes that stay keep
    their order, and the new ones follow. Ties go to the earlier.

    N never changes, so start from a root with room: `tree_from_parents(tokens, parents, sizes=1)`.

    Also returns each node's source, int32 [B, N]: its old index, or N plus its parent's, and 0 if it is unused. `out`
    is a pair of the two results, and its tree may be `tree`.
    """
    depth = integer("depth", depth, 0, MAX_DEPTH - 1)
    options = Options(depth, max(require_tree(tree).max_depth, depth + 1))
    if out is not None and not (isinstance(out, tuple) and len(out) == 2 and isinstance(out[0], Tree)):
        raise TypeError(f"out is a {type(out).__name__}; it should be a tuple of a Tree and the sources")
    inputs = (tree.tokens, tree.parents, tree.depths, tree.scores, tree.sizes, log_probs, token_ids)
    *arrays, sources = run(OPERATION, inputs, options, out and (*out[0]._arrays(), out[1]), stream, device, workspace)
    return as_tree(arrays, options.max_depth, out and out[0]), sources
