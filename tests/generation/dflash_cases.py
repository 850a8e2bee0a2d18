"""Tiny DFlash drafters, made and run by the `dflash` package, which is the oracle."""

import json

import dflash.model as oracle
import safetensors.torch
import torch
import transformers

from tests.generation.models import VOCAB, tiny

BLOCK = 6
_SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 5}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
KINDS = {
    "dflash": ({}, {}),
    "dflash, sliding, scaled": (
        _SLIDING | {"attention_bias": True, "rope_scaling": _YARN},
        {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0},
    ),
    "dflash, wide heads": ({"head_dim": 128}, {"output_multiplier": 2.0}),
    "dflash2": ({}, _SECOND),
    "dflash2, sliding both ways": (_SLIDING | {"is_causal": False}, _SECOND),
}


def target(name="llama", **changes):
    if name == "qwen3_5_text":
        changes |= {"layer_types": ["linear_attention"] * 3 + ["full_attention", "linear_attention"]}
    return tiny(name, **{"num_hidden_layers": 5, "initializer_range": 0.08} | changes).requires_grad_(False)


def config_of(kind, **changes):
    """In the form of the published ones."""
    outer, inner = KINDS[kind]
    inner = {"mask_token_id": VOCAB - 1, "target_layer_ids": [0, 2, 3]} | inner
    return {
        "architectures": ["DFlash2DraftModel" if "selector_rank" in inner else "DFlashDraftModel"],
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "model_type": "qwen3",
        "block_size": BLOCK,
        "dflash_config": inner,
        "num_target_layers": 5,
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-4,
        "rope_theta": 500.0,
        "vocab_size": VOCAB,
        **outer,
        **changes,
    }


def random_drafter(config, spread=0.1):
    torch.manual_seed(2)
    drafter = getattr(oracle, config["architectures"][0])(transformers.Qwen3Config(**json.loads(json.dumps(config))))
    for name, weight in drafter.named_parameters():
        weight.data.normal_(0, 0.7 if "codebook" in name else spread)
        if weight.ndim == 1 and "norm" in name:
            weight.data += 1
        if "base_kernel" in name:
            weight.data[:, 0] += 1
    return drafter.eval()


def publish(folder, config, weights, shards=1):
    weights = {name.replace("_codebook.weight", "_codebook"): tensor for name, tensor in weights.items()}
    files = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
        for i, name in enumerate(weights)
    }
    for file in set(files.values()):
        safetensors.torch.save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "dflash.py").write_text("raise SystemExit('remote code ran')")
    return str(folder)


def features(drafter, model, text):
    states = model(text[None], output_hidden_states=True, use_cache=False).hidden_states
    return oracle.extract_context_feature(states, drafter.target_layer_ids)


def blocks(drafter, model, roots):
    tokens = torch.nn.functional.pad(roots[:, None], (0, BLOCK - 1), value=drafter.mask_token_id)
    return model.get_input_embeddings().weight[tokens] * drafter.config.dflash_config.get("input_embedding_scale", 1)


@torch.no_grad()
def predictions(drafter, model, text, lengths):
    """The hidden states and logits of the block at each root `text[length]`, each worked out with no cache."""
    context = features(drafter, model, text)
    for length in lengths:
        block, positions = blocks(drafter, model, text[length, None]), torch.arange(length + BLOCK)[None]
        hidden = drafter(positions, noise_embedding=block, target_hidden=context[:, :length])[:, 1:]
        yield hidden, drafter.compute_logits(hidden, model.lm_head)


@torch.no_grad()
def log_prob(drafter, hidden, logits, position, previous, token, temperature):
    if not hasattr(drafter, "candidate_selector"):
        return (logits[0, position] / temperature).log_softmax(-1)[token].item()
    one = slice(position, position + 1)
    _, candidates, probs = drafter.candidate_selector.select(
        hidden[:, one], logits[:, one], previous[None], temperature
    )
    return probs[candidates == token].log().item()


def train(drafter, model, text, first, steps):
    """Teach it the blocks of `text` whose roots are from `first` on, all in one batch."""
    roots = torch.arange(first, len(text) - BLOCK + 1)
    places, context = roots[:, None] + torch.arange(BLOCK), torch.arange(len(text)).expand(len(roots), -1)
    visible = torch.cat([context < roots[:, None], torch.ones_like(places, dtype=torch.bool)], 1)
    inputs = {
        "position_ids": torch.cat([context, places], 1),
        "attention_mask": visible[:, None, None],
        "noise_embedding": blocks(drafter, model, text[roots]),
        "target_hidden": features(drafter, model, text).expand(len(roots), -1, -1),
    }
    optimizer = torch.optim.Adam(drafter.parameters(), 5e-3)
    for _ in range(steps):
        hidden = drafter(**inputs)[:, 1:]
        guesses = [drafter.compute_logits(hidden, model.lm_head)]
        if selector := getattr(drafter, "candidate_selector", None):
            queries = selector.predecessor_codebook(text[places[:, :-1]]) * selector.hidden_projection(hidden)
            guesses.append(guesses[0] + queries @ selector.successor_codebook.weight.T)
        optimizer.zero_grad()
        sum(torch.nn.functional.cross_entropy(logits.mT, text[places[:, 1:]]) for logits in guesses).backward()
        optimizer.step()
