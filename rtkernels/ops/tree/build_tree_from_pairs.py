"""build_tree_from_pairs: the best tree for a draft whose scores depend on the previous token."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    COUNT,
    FLOAT32,
    INDEX,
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
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH, TREE, TREE_FIELDS, Tree, as_tree, tree_shapes
from rtkernels.reference import pairs as reference
from rtkernels.reference.tree import TOLERANCE
from rtkernels.runtime.device import Device

MAX_WIDTH = 64

_THREADS = 512
_BY_NODES = {
    nodes: Variant(
        "tree/build_tree_from_pairs.cuh",
        f"build_tree_from_pairs<{_THREADS}, {nodes}, {pool}, {each}, {kib << 10}>",
        _THREADS,
        kib << 10,
    )
    for nodes, pool, each, kib in ((513, 2304, 2, 44), (2049, 4864, 4, 98))
}


class Options(NamedTuple):
    budget: int


class BuildTreeFromPairs(Operation):
    name = "build_tree_from_pairs"
    inputs = {"log_probs": FLOAT32, "token_ids": INDEX, "root_tokens": COUNT, "budgets": COUNT}
    outputs = TREE_FIELDS
    options = Options
    result = Tree
    variants = tuple(_BY_NODES.values())
    status_output = list(TREE_FIELDS).index("status")

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        levels, width = call.split_batch(call.token_ids, "L, K")
        if not (1 <= levels <= MAX_DEPTH and 1 <= width <= MAX_WIDTH):
            raise ValueError(
                f"token_ids has L = {levels} positions of K = {width} candidates; L should be from 1 to {MAX_DEPTH}, "
                f"and K from 1 to {MAX_WIDTH}"
            )
        call.log_probs.expect((*call.token_ids.shape, width), "a score for each pair of candidates in token_ids")
        call.expect_per_request(call.root_tokens, call.budgets)
        return tree_shapes(call.batch_shape, options.budget + 1)

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        variant = next(variant for nodes, variant in _BY_NODES.items() if options.budget < nodes)
        levels, width = call.token_ids.shape[-2:]
        arrays = (call.log_probs, call.token_ids, call.root_tokens, call.budgets, TREE(**call.outputs))
        return [Step(variant, call.batch, (*arrays, levels, width, options.budget))]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        log_probs, _, _, budgets = arrays
        read = np.ones(log_probs.shape[-3:], bool)
        read[0, 1:] = False
        refuse_where("log_probs", log_probs, read & np.isnan(log_probs), "it should be a log-probability, or -inf")
        advice = "a log-probability should be at most 0. If these are logits, take their log-softmax"
        refuse_where("log_probs", log_probs, read & (log_probs > TOLERANCE), advice)
        refuse_where("budgets", budgets, budgets < 0, "it should be 0 or more")

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        log_probs, token_ids, root_tokens, budgets = arrays
        return reference.build_tree_from_pairs(log_probs, token_ids, root_tokens, budgets, options.budget)


OPERATION = BuildTreeFromPairs()


def build_tree_from_pairs(
    log_probs: Any,
    token_ids: Any,
    budget: int,
    *,
    root_tokens: Any = None,
    budgets: Any = None,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Tree:
    """The root and the `budget` most probable paths through a draft in which each token depends on the one before.

    `token_ids` (int32 or int64) is [B, L, K] or [L, K], with K at most 64. `log_probs` is float32 [B, L, K, K] or
    [L, K, K], in any order: `log_probs[b, d, i, j]` scores candidate j at position d after candidate i at position
    d - 1. Of position 0 only row 0 is read. Equal scores go in lexicographic order of the candidates' indices. The
    other arguments, the sums and the result are as for `build_tree`.
    """
    budget = integer("budget", budget, 0, MAX_BUDGET)
    budgets = budget if budgets is None else min(budgets, budget) if type(budgets) is int else budgets
    inputs = (log_probs, token_ids, 0 if root_tokens is None else root_tokens, budgets)
    arrays = run(OPERATION, inputs, Options(budget), out, stream, device)
    return as_tree(arrays, shape_of("token_ids", token_ids)[-2], out)
