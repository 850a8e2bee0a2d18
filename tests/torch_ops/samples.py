"""Calls of every operation, as (name, args, kwargs) of tensors."""

import torch

import rtkernels.torch as rkt

NODES, PAGE = 6, 8


def samples(where, batch=3):
    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=random).to(where, dtype)

    def integers(values, dtype=torch.int32):
        return torch.as_tensor(values).to(where, dtype)

    random, pages = torch.Generator().manual_seed(batch), 40
    draft, logits = normal(batch, 4, 100), normal(batch, NODES, 100)
    log_probs, token_ids = rkt.topk_log_probs(draft, 5)
    tree = rkt.build_tree(log_probs, token_ids, NODES - 1)
    table = integers(torch.randperm(pages, generator=random)[: 4 * batch].view(batch, 4), torch.int64)
    lens, per_request = integers([9 + 2 * b for b in range(batch)]), normal(batch, dtype=torch.float32).abs()
    positions, slots = rkt.tree_slots(tree, table, lens, PAGE)
    targets = tree.tokens.gather(1, tree.first_child.clamp(min=0).long())
    accepted = rkt.accept_tree(tree, targets)
    keys, values, latents = normal(pages, PAGE, 2, 64), normal(pages, PAGE, 2, 64), normal(pages, PAGE, 576)
    q, (k, v) = normal(batch, NODES, 4, 64), normal(batch, NODES, 4, 64).chunk(2, 2)
    stored = (normal(64, 64, dtype=torch.float32), positions, slots)
    fp8_keys = torch.zeros(pages, PAGE, 132, dtype=torch.uint8, device=where)
    plan = rkt.plan_attention(lens, tree, 4, kv_heads=2)
    texts, recycled = table.repeat(1, 8).int(), torch.zeros(8, 64, 8, dtype=torch.int32, device=where)
    predicted = rkt.topk_log_probs(logits, 8)
    rkt.update_table_from_text(recycled, texts, lens, *predicted)
    x, filters, tail, own = q[:, :, 1], (normal(64, 4), normal(64)), normal(batch, 3, 64), integers(range(batch))
    gates = (
        -normal(batch, NODES, 2, 1, dtype=torch.float32).abs(),
        normal(batch, NODES, 2, dtype=torch.float32).sigmoid(),
    )
    written = (k, v, *gates, normal(batch, 2, 64, 64, dtype=torch.float32), own)
    int4 = rkt.Quantized(normal(16, 16).view(torch.int32), normal(16, 2), normal(2, 4).view(torch.int32))
    routed, fp8 = rkt.route_experts(x, normal(6, 64), 2), torch.float8_e4m3fn
    return [
        ("tree_conv", (x, *filters, tail, own, tree), {"activation": "silu"}),
        ("extend_conv", (x, filters[0], None, tail, own, 4), {}),
        ("commit_conv", (x, tail, own, accepted), {}),
        ("tree_recurrence", (q[:, :, :2], *written, tree), {"normalize": True, "scale": 0.125}),
        ("extend_recurrence", (q[:, :, :2], *written, lens.clamp(max=4)), {"delta": False}),
        ("commit_recurrence", (*written, accepted), {"normalize": True}),
        ("sample_tokens", (logits,), {"temperature": 0.8, "seeds": 3, "top_k": 20, "top_p": per_request.clamp(max=1)}),
        ("token_log_probs", (logits, tree.tokens), {}),
        ("penalize_logits", (logits, tree, texts, lens), {"repetition_penalty": 1.2, "presence_penalty": per_request}),
        ("append_tokens", (accepted, texts, lens, lens + 1), {"stop_tokens": [3]}),
        ("trim_tree", (tree, table, lens, PAGE), {"max_position": 12}),
        ("linear", (q[:, :, 1], normal(32, 64), normal(32)), {"activation": "silu", "next_weight": normal(8, 16)}),
        (
            "linear",
            (q[:, :, 1], (normal(16, 64), normal(8, 64), normal(8, 64)), (normal(16), normal(8), normal(8))),
            {},
        ),
        (
            "linear",
            (q, [normal(8, 64), normal(8, 64)]),
            {"activation": "silu", "next_weight": (normal(8, 8), normal(16, 8))},
        ),
        ("add_rms_norm", (q[:, :, 1], normal(64)), {"residual": normal(batch, NODES, 64)}),
        ("rope_store_kv", (q, k, v, *stored, keys, values), {"q_weight": normal(64), "k_weight": normal(64)}),
        ("rope", (q, *stored[:2]), {"q_weight": normal(64), "weight_offset": 1}),
        ("quantized_linear", (x, (int4, int4)), {"activation": "silu"}),
        ("quantized_linear", (x, rkt.Quantized(normal(8, 64, dtype=fp8), normal(1, 1).float()), normal(8)), {}),
        ("route_experts", (x, normal(6, 64), 2), {"slots": slots, "bias": normal(6).float(), "groups": 2}),
        ("experts", (x, *routed, normal(6, 32, 64), normal(6, 64, 16)), {"shared": x}),
        ("gate_heads", (k, v), {"activation": "silu", "weight": normal(64)}),
        ("delta_gates", (x[..., :3], x[..., 5:8], normal(3), normal(3)), {}),
        ("gated_activation", (q,), {"activation": "gelu"}),
        ("build_tree_from_table", (recycled, texts, lens, 9), {}),
        ("update_table_from_tree", (recycled, texts, lens, tree, *predicted), {}),
        ("update_table_from_text", (recycled, texts, lens, *predicted), {"start": 2}),
        ("grow_tree", (tree, *predicted, 1), {}),
        ("build_tree_from_pairs", (normal(batch, 4, 5, 5, dtype=torch.float32).log_softmax(-1), token_ids, 12), {}),
        (
            "tree_attention",
            (q, keys, values, table, lens, tree),
            {"scale": 0.1, "sinks": normal(4).float(), "soft_cap": 9},
        ),
        ("block_attention", (q, keys, values, table, lens), {"scale": 0.125, "causal": True, "window": 5}),
        ("build_tree", (log_probs, token_ids, 40), {"root_tokens": lens, "budgets": 33}),
        ("build_tree_from_logits", (draft, 7), {"temperature": 0.5}),
        ("tree_from_parents", (tree.tokens, tree.parents), {"sizes": tree.sizes}),
        ("accept_tree", (tree, targets), {"stop_tokens": [3, 4], "max_tokens": 2}),
        ("topk_log_probs", (logits, 3), {"temperature": per_request}),
        ("sample_tokens", (logits,), {}),
        ("sample_tokens", (logits,), {"temperature": 0.8, "seeds": lens.long(), "positions": positions}),
        ("tree_slots", (tree, table[:, :2], lens, PAGE), {}),
        ("store_kv", (k, v, slots, keys, values), {}),
        ("store_mla_kv", (normal(batch, NODES, 576), normal(512), *stored, latents), {"eps": 1e-5}),
        ("store_index_k", (normal(batch, NODES, 128), normal(128), *stored, fp8_keys), {}),
        ("select_tokens", (normal(batch, NODES, 2, 128), gates[1], fp8_keys, table, lens, tree, 4), {}),
        ("select_tokens", (None, None, latents, table, lens, tree, 4), {"rate": 2}),
        ("pool_entries", (keys[:, :, 0], values[:, :, 0], stored[0][:4], table, lens, tree, table, PAGE), {}),
        ("store_shared_kv", (normal(batch, NODES, 512), normal(512), *stored, normal(pages, PAGE, 512)), {}),
        ("merge_attention", (k, gates[1], v, -gates[1]), {}),
        ("compact_kv", ([keys, fp8_keys], accepted, table, lens), {"layouts": ["rows", "index_fp8"]}),
        ("plan_attention", (lens, tree, 4), {}),
        ("tree_attention", (q, keys, values, table, lens, tree), {"scale": 0.125, "plan": plan}),
        ("tree_attention", (q, keys, values, table, lens, tree), {"scale": 0.125, "return_lse": True}),
        ("tree_mla_attention", (normal(batch, NODES, 2, 576), latents, table, lens, tree), {"scale": 0.05}),
        ("dense_mask", (tree,), {}),
        ("tree_from_mask", (rkt.formats.dense_mask(tree),), {"tokens": tree.tokens}),
        ("tree_from_mask", (rkt.formats.dense_mask(tree).view(torch.uint8),), {}),
        ("additive_mask", (tree, 5, torch.bfloat16), {}),
        ("to_sglang", (tree, lens), {"mask_mode": "qlen_only"}),
        ("accepted_to_sglang", (accepted, tree), {}),
    ]
