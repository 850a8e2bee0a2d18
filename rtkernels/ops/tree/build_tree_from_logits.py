"""build_tree_from_logits: topk_log_probs into the workspace, then build_tree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    integer,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.logits import topk_log_probs
from rtkernels.ops.logits.rows import LOGITS, TEMPERATURES, check_temperatures, split_temperature, split_vocab
from rtkernels.ops.results import MAX_BUDGET, MAX_DEPTH, TREE_FIELDS, Tree, as_tree, tree_shapes
from rtkernels.ops.tree import build_tree
from rtkernels.runtime.device import Device


class Options(NamedTuple):
    budget: int
    k: int | None
    one_temperature: float | None


def _top_k_options(options: Options, vocab: int) -> topk_log_probs.Options:
    """No tree reaches a rank beyond its budget."""
    budget, k, number = options
    return topk_log_probs.Options(min(vocab if k is None else k, max(budget, 1)), number)


class BuildTreeFromLogits(Operation):
    name = "build_tree_from_logits"
    inputs = {"logits": LOGITS, "temperature": TEMPERATURES, "root_tokens": COUNT, "budgets": COUNT}
    outputs = TREE_FIELDS
    options = Options
    result = Tree
    variants = (*topk_log_probs.OPERATION.variants, *build_tree.OPERATION.variants)

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        budget, k, _ = options
        split_vocab(call)
        levels, vocab = call.split_batch(call.logits, "L, V")
        if not 1 <= levels <= MAX_DEPTH:
            raise ValueError(f"logits has L = {levels} positions; L should be from 1 to {MAX_DEPTH}")
        topk_log_probs.check_k(k or 1, vocab)
        call.expect_per_request(call.temperature, call.root_tokens, call.budgets)
        return tree_shapes(call.batch_shape, budget + 1)

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        top_k = _top_k_options(options, call.logits.shape[-1])
        shape = (*call.logits.shape[:-1], top_k.k)
        log_probs, token_ids = call.scratch(shape, "float32"), call.scratch(shape, "int32")
        vars(call).update(
            log_probs=log_probs.seen_as(spec=FLOAT32),
            token_ids=token_ids.seen_as(spec=INDEX),
        )
        return [
            *topk_log_probs.top_k_steps(call, top_k, log_probs, token_ids),
            *build_tree.OPERATION.steps(call, build_tree.Options(options.budget), device),
        ]

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        _, temperatures, _, budgets = arrays
        check_temperatures(temperatures)
        refuse_where("budgets", budgets, budgets < 0, "it should be 0 or more")

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        draft = topk_log_probs.OPERATION.reference(arrays[:2], _top_k_options(options, arrays[0].shape[-1]))
        return build_tree.OPERATION.reference([*draft, *arrays[2:]], build_tree.Options(options.budget))


OPERATION = BuildTreeFromLogits()


def build_tree_from_logits(
    logits: Any,
    budget: int,
    *,
    root_tokens: Any = None,
    budgets: Any = None,
    k: int | None = None,
    temperature: Any = 1.0,
    out: Any = None,
    workspace: Workspace | None = None,
    stream: Any = None,
    device: Any = None,
) -> Tree:
    """`build_tree` of `topk_log_probs`, for a drafter's logits: [B, L, V] or [L, V], of 16- or 32-bit floats.

    `root_tokens` and `budgets` are integers [B], and `temperature` is a number or float32 [B]. `k` limits the
    candidates at each position; by default they are all that the budget can use. Returns a Tree of budget + 1 nodes.
    """
    budget = integer("budget", budget, 0, MAX_BUDGET)
    temperatures, number = split_temperature(temperature)
    options = Options(budget, None if k is None else integer("k", k, 1, topk_log_probs.MAX_K), number)
    inputs = (logits, temperatures, 0 if root_tokens is None else root_tokens, budget if budgets is None else budgets)
    arrays = run(OPERATION, inputs, options, out, stream, device, workspace)
    return as_tree(arrays, shape_of("logits", logits)[-2], out)
