"""DeepSeek-V4's compressors, whose entries its attention sees beside a sliding window."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import rtkernels.torch as rkt
from rtkernels import Accepted, Tree
from rtkernels.generation.models.alterations import alteration
from rtkernels.generation.models.anatomy import Anatomy
from rtkernels.generation.models.general import GeneralTarget, Run
from rtkernels.generation.models.interface import listener
from rtkernels.generation.models.recipes import NoRecipeError
from rtkernels.generation.models.rope import AngleTables
from rtkernels.generation.state.cache import LayerShape
from rtkernels.generation.state.entries import EntryLayer
from rtkernels.generation.state.keys_and_values import AttentionLayer
from rtkernels.generation.state.memory import PAGE_SIZE
from rtkernels.generation.state.passes import Pass, TreePass
from rtkernels.ops.attention.pool_entries import MAX_RATE
from rtkernels.ops.attention.select_tokens import MAX_HEADS
from rtkernels.reference.kv import KEY_WIDTH, LATENT_WIDTH, ROPE_WIDTH


class Pooler(NamedTuple):
    """A compressor, or its indexer. Its last tokens' gates and values lie in a window, as keys and values do."""

    module: Any
    recent: int
    entries: int
    """The places of the two states."""
    angles: AngleTables

    def store(self, at: Pass, x: Tensor) -> None:
        rows = (project(x).unflatten(-1, (-1, KEY_WIDTH)) for project in (self.module.gate_proj, self.module.kv_proj))
        at.states[self.recent].store(at, *rows)
        self._pool(at, at.tree if isinstance(at, TreePass) else x.shape[1])
        if isinstance(at, TreePass) and at.tree.max_depth:
            at.after_compaction.append(self._pool)

    def _pool(self, at: Pass, nodes: Tree | Accepted | int) -> None:
        recent, state, module = at.states[self.recent], at.states[self.entries], self.module
        rows = (recent.values.flatten(2), recent.keys.flatten(2), module.position_bias.detach().float())
        text, table = (at.tables[recent.pool], at.lengths), at.tables[state.pool]
        x, positions, slots = rkt.pool_entries(*rows, *text, nodes, table, PAGE_SIZE, overlap=_overlaps(module))
        inputs, eps = (x, module.kv_norm.weight, self.angles.cos_sin, positions, slots), module.kv_norm.variance_epsilon
        if module.head_dim == KEY_WIDTH:
            rkt.store_index_k(*inputs, state.index_keys, eps=eps, hadamard=False)
        else:
            rkt.store_shared_kv(*inputs, state.entries, eps=eps)

    def ask(self, at: Pass, x: Tensor, low_rank_queries: Tensor) -> tuple[Tensor, Tensor, int]:
        """An indexer's queries, weights and k. They lack two positive factors, which change no choice."""
        plain, turned = self.module.q_b_proj(low_rank_queries).unflatten(-1, (-1, KEY_WIDTH)).split(ROPE_WIDTH, -1)
        q = torch.cat([plain, rkt.rope(turned, self.angles.cos_sin, at.positions, interleaved=True)], -1)
        weights = self.module.scorer.weights_proj(x).float()
        return q.to(at.states[self.entries].index_keys.dtype), weights, self.module.index_topk


class CompressedRun(Run):
    x: Tensor
    low_rank_queries: Tensor
    """The current attention layer's, which hooks leave here."""

    def mix(self, module: Any, state: Any, q: Tensor, sinks: Tensor | None) -> Tensor:
        if not hasattr(module, "poolers"):
            return super().mix(module, state, q, sinks)
        at, (compressor, *indexer) = self.at, module.poolers
        for pooler in module.poolers:
            pooler.store(at, self.x)
        index = indexer[0].ask(at, self.x, self.low_rank_queries) if indexer else None
        of_entries = at.states[compressor.entries].attend(at, q, state.layer.scale, index)
        return rkt.merge_attention(*at.mix(state, q, sinks, True), *of_entries)


class CompressedTarget(GeneralTarget):
    """The model's own layers run with their compressors set aside, and our attention adds the entries."""

    @property
    def run_class(self) -> type[Run]:
        return CompressedRun

    def __init__(self, model: Any, anatomy: Anatomy) -> None:
        super().__init__(model, anatomy)
        attentions = [one for one in self.shadow.modules() if hasattr(one, "compressor_aside")]
        self._angles = AngleTables(attentions[0].compressor_aside.rotary_emb, "compress")
        for attention in attentions:
            compressor = attention.compressor_aside
            parts = [compressor, *filter(None, [getattr(compressor, "indexer", None)])]
            _check(*parts)
            entries = self._add(EntryLayer(compressor.compress_rate, has_index=len(parts) > 1))
            attention.poolers = [Pooler(one, self._add(_recent(one)), entries, self._angles) for one in parts]
            attention.q_a_proj.register_forward_pre_hook(_note_input, prepend=True)
            attention.q_a_norm.register_forward_hook(_note_queries)

    def start(self, length: int, positions: int, long: bool) -> None:
        super().start(length, positions, long)
        self._angles.fill(length, positions)

    def _add(self, layer: LayerShape) -> int:
        self.layers = [*self.layers, layer]
        return len(self.layers) - 1


def _overlaps(module: Any) -> bool:
    return bool(module.position_bias.shape[1] > module.head_dim)


def _recent(module: Any) -> AttentionLayer:
    heads = module.position_bias.shape[1] // KEY_WIDTH
    return AttentionLayer(heads, heads, KEY_WIDTH, 1.0, window=module.compress_rate << _overlaps(module))


def _check(compressor: Any, indexer: Any = None) -> None:
    """We stand in for these modules, and a short text wouldn't show it if they did something else."""
    replaced = [compressor, compressor.kv_norm, compressor.rotary_emb]
    if indexer is not None:
        replaced += [indexer, indexer.kv_norm, indexer.rotary_emb, indexer.scorer]
    for module in replaced:
        is_theirs = type(module).__module__.startswith("transformers.models.deepseek_v4.")
        if reason := alteration(module) if is_theirs else "is not one of its own classes":
            raise NoRecipeError(f"a {type(module).__name__} {reason}")
    rate, rope_width = compressor.compress_rate, 2 * len(compressor.rotary_emb.compress_inv_freq)
    if (compressor.head_dim, rope_width) != (LATENT_WIDTH, ROPE_WIDTH):
        raise NoRecipeError(f"its heads aren't {LATENT_WIDTH} wide with RoPE on {ROPE_WIDTH}")
    if rate & (rate - 1) or rate > MAX_RATE:
        raise NoRecipeError(f"it pools {rate} tokens, which isn't a power of 2 up to {MAX_RATE}")
    if indexer is not None and (indexer.head_dim != KEY_WIDTH or indexer.num_heads > MAX_HEADS):
        heads = f"{indexer.num_heads} heads of {indexer.head_dim}"
        raise NoRecipeError(f"its indexer has {heads}, and ours up to {MAX_HEADS} of {KEY_WIDTH}")


def _note_input(_: Any, args: tuple[Tensor]) -> None:
    (listener.get().x,) = args


def _note_queries(_: Any, args: Any, queries: Tensor) -> None:
    listener.get().low_rank_queries = queries
