"""Tiny random models. Their weights are large, so that attention is sharp and a wrong position or mask shows."""

import torch
import transformers

from rtkernels.generation import RecyclingDrafter

VOCAB = 120
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
_OWN_HEAD_SIZE = {"head_dim": ..., "num_key_value_heads": ...}
_MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_ROPE = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}

_GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 9,
    "layer_types": _MIXED["layer_types"] * 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 5.0,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
}

FUSED = {
    "llama": {},
    "llama, biases, tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama, dynamic rope": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    "mistral": {"sliding_window": 9},
    "ministral": _MIXED,
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"head_dim": 128, "rope_parameters": {"rope_type": "yarn", **_ROPE}},
    "ernie4_5": {},
    "phi3": {"head_dim": 96, "partial_rotary_factor": 0.75},
    "gemma3_text": {"head_dim": 256, "final_logit_softcapping": 5.0, **_MIXED},
    "gemma4_text": _GEMMA4,
    "gemma4_text, keys as values": _MIXED
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0]},
    "qwen3_5_moe_text": QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 32, "intermediate_size": ...},
    "glm4_moe": _GROUPED | {"use_qk_norm": True, "routed_scaling_factor": 1.5},
}
_MLA = _GROUPED | {"head_dim": ..., "num_key_value_heads": 4, "initializer_range": 0.08}
_SPARSE = _MLA | {"q_lora_rank": 32, "index_topk": 6, "index_n_heads": 24, "qk_nope_head_dim": 64, "v_head_dim": 64}
MLA = {
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "deepseek_v2, mla": _MLA | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "glm4_moe_lite": _MLA | {"q_lora_rank": 32, "first_k_dense_replace": ...},
    "youtu": {"head_dim": ..., "num_key_value_heads": 4, "q_lora_rank": 32, "initializer_range": 0.08},
    "deepseek_v3, mla": _MLA
    | {"q_lora_rank": 32, "rope_parameters": {"rope_type": "yarn", "mscale_all_dim": 1.0, **_ROPE}},
    "mistral4": _MLA
    | {
        "q_lora_rank": 32,
        "rope_parameters": _ROPE
        | {"rope_type": "yarn", "llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 16},
    },
}
DEEPSEEK_V4 = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "head_dim": 512,
    "num_key_value_heads": 1,
    "n_routed_experts": 4,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 9,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_topk": 3,
    "initializer_range": 0.08,
}
GENERAL = {
    "deepseek_v4": DEEPSEEK_V4 | {"intermediate_size": ...},
    "llama, narrow heads": {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
    },
    "cohere": {"head_dim": ...},
    "deepseek_v3": {
        "head_dim": ...,
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "first_k_dense_replace": 2,
    },
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 64, **_MIXED},
    "llama4_text": {
        "attention_chunk_size": 12,
        "floor_scale": 7,
        "no_rope_layers": [1, 0],
        "intermediate_size_mlp": 32,
        "num_local_experts": 2,
    },
    "gemma4_text, experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gpt2": {**_OWN_HEAD_SIZE, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _OWN_HEAD_SIZE,
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "yarn", **_ROPE},
        **_MIXED,
    },
    "granite": {"residual_multiplier": 0.9, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4},
    "olmo2": {},
    "opt": {**_OWN_HEAD_SIZE, "ffn_dim": 96, "word_embed_proj_dim": 32, "init_std": 0.15},
    "phi": {"head_dim": ...},
    "smollm3": {"no_rope_layers": [1, 0]},
}
MODELS = FUSED | MLA | GENERAL


def tiny(name="llama", dtype=torch.float32, device="cpu", **changes):
    sizes = _COMMON | MODELS.get(name, {}) | changes
    config = transformers.AutoConfig.for_model(
        name.split(",")[0], **{key: x for key, x in sizes.items() if x is not ...}
    )
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager"} if name == "gemma2" else {}
    build = transformers.AutoModelForCausalLM.from_config
    if name == "mistral4":  # which is listed only inside its wrapper
        build = transformers.Mistral4ForCausalLM._from_config
    model = build(config, dtype=dtype, **eager).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # norms, biases and sinks
            weight.data += 0.2 * torch.randn_like(weight)
    for layer in model.modules():
        if hasattr(layer, "layer_scalar"):
            layer.layer_scalar.uniform_(0.5, 1.5)
        if hasattr(layer, "position_bias") and hasattr(layer, "compress_rate"):
            layer.position_bias.data.normal_()
        if hasattr(layer, "e_score_correction_bias"):
            layer.e_score_correction_bias.normal_(std=0.1)
    if "index_topk" in sizes:  # with a padding token of zeros all scores tie, and transformers has no rule for that
        model.get_input_embeddings().weight.data[0].normal_(std=0.08)
    return model.to(device)


def prompts(*lengths, device="cpu"):
    """Padded on the left."""
    tokens = torch.randint(2, VOCAB, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (tokens * mask).to(device), "attention_mask": mask.long().to(device)}


def kept_table(device="cpu"):
    """A second call finds its text there, so deep paths are accepted."""
    return RecyclingDrafter(VOCAB, device=device, slots=8192)


def assert_equals_generate(generator, inputs, **settings):
    """Returns the output."""
    output = generator.generate(**inputs, **settings)
    assert output.tolist() == generator.model.generate(**inputs, **settings).tolist()
    return output
