"""A tiny random model of any architecture, and what the generator makes of it.

`python -m tests.generation.architectures` tries them all, and writes the lists of the supported-models page.
"""

import dataclasses
import json
import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

from rtkernels.generation import Generator, UnsupportedModelError
from tests.generation.models import DEEPSEEK_V4, VOCAB, kept_table, prompts
from tests.support import ROOT

PAGE, _RECORD = ROOT / "docs" / "guide" / "models.md", Path(__file__).with_suffix(".json")
LAYERS, WINDOW = 4, 9
_MOST_WEIGHTS = 20_000_000
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size n_embd d_model embedding_size emb_dim word_embed_proj_dim embed_dim lru_width embedding_dim",
    32: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size global_head_dim "
    "shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank dense_intermediate_size mamba_d_head mamba_head_dim",
    16: "head_dim d_kv v_head_dim qk_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim rotary_dim "
    "hidden_size_per_layer_input mamba_d_state ssm_state_size mamba_chunk_size chunk_size kv_channels",
    WINDOW: "sliding_window attention_chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
}
_SIZES[4] += (
    " num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads"
    " mamba_n_heads mamba_num_heads"
)
_SIZES[2] = "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk linear_num_key_heads n_groups"
_SIZES[1] = "n_group topk_group first_k_dense_replace"
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SET = {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True, "bos_token_id": 1, "pad_token_id": 0}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_n_groups": 2}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 24, "index_topk": 6}
_ALTERNATE = ["linear_attention", "full_attention"] * 2
_WITH_RECIPES = (
    "ernie4_5 gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm4_moe llama ministral "
    "mistral qwen2 qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe"
)
_CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v32": _INDEXER,
    "deepseek_v4": DEEPSEEK_V4,
    "glm_moe_dsa": _INDEXER,
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": _ALTERNATE},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "moshi": {"sliding_window": 256},
    "nemotron": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "phi3": {"num_attention_heads": 1, "num_key_value_heads": 1},
} | {name: {"head_dim": 64} for name in _WITH_RECIPES.split()}
"""What an architecture needs besides, in its text config."""


def _shrunk(default, changes):
    settings, layers = {}, getattr(default, "num_hidden_layers", None)
    for name in (field.name for field in dataclasses.fields(default) if field.init and field.name[0] != "_"):
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = _shrunk(value, changes if name == "text_config" else {})
        elif name in _SET:
            settings[name] = _SET[name]
        elif name.endswith(("token_id", "token_index")):
            settings[name] = None if name == "eos_token_id" else value and VOCAB - 1
        elif name in _SMALL and isinstance(value, int) and value > 0:
            settings[name] = _SMALL[name]
        elif isinstance(value, list) and len(value) == layers:  # one of each kind of layer, and the last as it was
            kinds = [one for place, one in enumerate(value) if one not in value[:place]]
            settings[name] = [*(kinds * LAYERS)[: LAYERS - 1], value[-1]]
            settings[name] = [_SMALL[name]] * LAYERS if name in _SMALL else settings[name]
    if "kv_lora_rank" in vars(default):
        settings = {name: one for name, one in settings.items() if not name.endswith("head_dim") or "linear" in name}
        settings |= {"num_key_value_heads": 4}
    return type(default)(**settings | ({} if hasattr(default, "text_config") else changes))


def tiny_model(model_type):
    """The default config, with its sizes shrunk."""
    config = _shrunk(transformers.AutoConfig.for_model(model_type), _CHANGES.get(model_type, {}))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert count < _MOST_WEIGHTS, f"it has {count:,} weights"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # norms, biases and sinks
            weight.data += 0.2 * torch.randn_like(weight)
    return model


def outcome(model_type):
    """Its path, the reason for its refusal, or "not tried". A second call accepts deep paths."""
    settings = {"max_new_tokens": 16, "eos_token_id": None, "forced_eos_token_id": None}
    try:
        model, inputs = tiny_model(model_type), prompts(12, 5)
        wanted = model.generate(**inputs, **settings)
    except Exception:
        return "not tried"
    try:
        generator = Generator(model, drafter=kept_table(), budget=7)
    except UnsupportedModelError as error:
        return re.sub(r" \(\w+Error.*", "", str(error).split(": ", 1)[1])
    for _ in range(2):
        assert generator.generate(**inputs, **settings).tolist() == wanted.tolist()
    assert generator.stats.tokens_per_step > 1.2
    alone = prompts(3)
    assert generator.generate(**alone, **settings).tolist() == model.generate(**alone, **settings).tolist()
    return generator.path


def recorded():
    record = json.loads(_RECORD.read_text())
    return record["transformers"], record["outcomes"]


def lists():
    version, outcomes = recorded()
    names = defaultdict(set)
    for model_type, found in outcomes.items():
        names[found].add(re.sub(r"(For[A-Z]|(Model)?(With)?LMHead).*", "", ARCHITECTURES[model_type]))
    without = names.pop("not tried").difference(*names.values())
    runs = [f"| `{path}` | {', '.join(sorted(names.pop(path)))} |" for path in ("fused", "mla", "general")]
    untried = ", ".join(sorted(without))
    refused = [f"| {reason} | {', '.join(sorted(kinds))} |" for reason, kinds in sorted(names.items())]
    head = f"| Path, with transformers {version} | Architecture |"
    tables = [head, "|---|---|", *runs, "", "| Refused, because | Architecture |", "|---|---|", *refused]
    return "\n".join(
        [*tables, "", f"Not tried, for want of a tiny model that transformers itself can run: {untried}.", ""]
    )


if __name__ == "__main__":
    everything = {model_type: outcome(model_type) for model_type in sorted(ARCHITECTURES)}
    _RECORD.write_text(json.dumps({"transformers": transformers.__version__, "outcomes": everything}, indent=1) + "\n")
    PAGE.write_text(PAGE.read_text().partition("| Path, with transformers")[0] + lists())
