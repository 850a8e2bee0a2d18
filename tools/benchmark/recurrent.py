"""A tree through one of Qwen3.5-9B's Gated DeltaNet layers, beside SGLang's kernel if that is installed."""

from collections.abc import Iterator
from typing import Any

import torch

import rtkernels.torch as rkt
from tools.benchmark.attention import PEAK_BYTES_PER_US, ROTATED_BYTES
from tools.benchmark.measure import Peers, Row, check, torch_us
from tools.benchmark.trees import DRAFTS

KEY_HEADS, HEADS, SIZE, LAYERS = 16, 32, 128, 24
TARGETS = {(1, 1): None, (1, 16): 10, (1, 64): 20, (8, 16): 40}
"""By batch and nodes."""
_SGLANGS = "sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent"


def rows(peers: Peers) -> Iterator[Row]:
    for (batch, nodes), target in TARGETS.items():
        yield _row(batch, nodes, target, getattr(peers, _SGLANGS))


def _row(batch: int, nodes: int, target: float | None, sglang: Any) -> Row:
    """Ours includes the gates, and the commit of the draft's likeliest chain, which as in a step follows all
    layers' trees. SGLang's has no commit."""
    tokens, parents = (torch.tensor(DRAFTS[name][8 : 8 + batch, :nodes]).cuda() for name in ("tokens", "parents"))
    tree = rkt.tree_from_parents(tokens, parents)
    accepted = rkt.accept_tree(tree, tokens.gather(1, tree.first_child.clamp(0).long()))
    q, k = torch.randn(2, batch, nodes, KEY_HEADS, SIZE).bfloat16().cuda()
    v = torch.randn(batch, nodes, HEADS, SIZE).bfloat16().cuda()
    (a, b), (a_log, dt_bias) = (torch.randn(2, *shape).bfloat16().cuda() for shape in (v.shape[:3], [HEADS]))
    state, slots = torch.randn(batch, HEADS, SIZE, SIZE).cuda(), torch.arange(batch).int().cuda()
    states = [state.clone() for _ in range(max(int(ROTATED_BYTES / state.nbytes) + 1, LAYERS))]

    def verify(state: Any) -> Any:
        g, beta = rkt.delta_gates(a, b, a_log, dt_bias)
        return rkt.tree_recurrence(q, k, v, g[..., None], beta, state, slots, tree, scale=SIZE**-0.5, normalize=True)

    def step() -> None:
        for one in states:
            verify(one)
        for layer, one in enumerate(states):
            rkt.commit_recurrence(
                k, v, g[..., None], beta, one, slots, accepted, normalize=True, after_commit=layer > 0
            )

    def each_layer(work: Any) -> float:
        return torch_us(torch, lambda: [work(one) for one in states], 1) / len(states)

    def theirs(state: Any) -> Any:
        return sglang.fused_sigmoid_gating_delta_rule_update(
            *(a_log, a, dt_bias, 1.0, 20.0, q, k, v, b, state, slots),
            use_qk_l2norm_in_kernel=True,
            disable_state_update=True,
            intermediate_states_buffer=each_nodes,
            intermediate_state_indices=slots,
            cache_steps=nodes,
            retrieve_parent_token=parents,
        )

    mixed, (g, beta) = verify(state), rkt.delta_gates(a, b, a_log, dt_bias)
    on_host = [one.cpu() for one in (q, k, v, g[..., None], beta, state, slots)]
    on_host.append(rkt.tree_from_parents(tokens.cpu(), parents.cpu()))
    wanted = rkt.tree_recurrence(*on_host, scale=SIZE**-0.5, normalize=True)
    check(torch.allclose(mixed.cpu(), wanted, 2**-6, 2**-9), "tree_recurrence")
    peers = {"no commit": each_layer(verify)}
    if sglang:
        each_nodes = state.new_empty(batch, nodes, HEADS, SIZE, SIZE)
        check(torch.allclose(mixed, theirs(state), 2**-5, 2**-7), "SGLang's recurrence")
        peers["SGLang"] = each_layer(theirs)
    time, floor = torch_us(torch, step, 1) / len(states), 2 * state.nbytes / PEAK_BYTES_PER_US
    return Row("Gated DeltaNet", f"{batch} x {nodes}", time, target=target, floor=floor, peers=peers)
