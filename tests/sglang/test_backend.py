"""--attention-backend rtkernels in the real Engine. Each tiny model is its own drafter, which SGLang doesn't show the
prompt's first token, so it is right often but not always."""

import pytest
import torch

from tests.generation.models import VOCAB, tiny
from tests.sglang.engines import ON_GPU, Engine, ask, shortfall, steps

NEAR_TIE, WITH_FP8 = 0.04, 0.15
NEW_TOKENS = 40 if ON_GPU else 16
PROMPTS = [
    torch.randint(2, VOCAB, (n,), generator=torch.Generator().manual_seed(n)).tolist()
    for n in (70 if ON_GPU else 20, 3, 14)
]
CALLS = [ask(PROMPTS, NEW_TOKENS), ask(PROMPTS[1:2], NEW_TOKENS)]
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 10}
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
FAN = {"speculative_num_steps": 1, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 5}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
MODELS = {
    "grouped": ("llama", {"head_dim": 128}),
    "mla": (
        "deepseek_v2, mla",
        {"first_k_dense_replace": 2, "moe_layer_freq": 1, "initializer_range": 0.065, "rope_parameters": YARN},
    ),
    "window, soft cap": (
        "gemma2",
        {"initializer_range": 0.05, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    ),
    "window, sinks": ("gpt_oss", {"num_local_experts": 2, "intermediate_size": 256, "swiglu_limit": 7.0}),
    "heads of 32": ("llama", {"head_dim": 32}),
}


@pytest.fixture
def start(tmp_path):
    def start(name, *variants):
        kind, changes = MODELS[name]
        model = tiny(kind, torch.bfloat16, **{"hidden_size": 256, "initializer_range": 0.08} | changes)
        model.model.norm.weight.data.normal_(-(kind == "gemma2"))  # or tied embeddings would repeat one token
        model.save_pretrained(folder := tmp_path / "model")
        common = {"model_path": folder, "speculative_draft_model_path": folder, "speculative_algorithm": "STANDALONE"}
        common["attention_backend"] = "rtkernels"
        return model.float(), *(Engine(tmp_path / str(i), CALLS, **common | one) for i, one in enumerate(variants))

    return start


def checked(model, engine, tolerance=NEAR_TIE, most_steps=3 * NEW_TOKENS):
    answers = [answer for call in engine.answers() for answer in call]
    assert [len(answer["output_ids"]) for answer in answers] == [NEW_TOKENS] * 4
    assert shortfall(model, [*PROMPTS, PROMPTS[1]], answers) < tolerance, "a token isn't plain decoding's"
    assert len({token for answer in answers for token in answer["output_ids"]}) > NEW_TOKENS / 2
    assert sum(map(steps, answers)) <= most_steps  # with nothing accepted, a step for each token
    return answers


@pytest.mark.parametrize("name", ["grouped", "mla"])
def test_tokens_are_plain_decodings_and_steps_are_tritons(start, name):
    model, ours, triton = start(name, TREE, TREE | {"attention_backend": "triton"})
    pairs = zip(checked(model, ours), checked(model, triton), strict=True)
    counts = [(steps(a), steps(b)) for a, b in pairs if a["output_ids"] == b["output_ids"]]  # a near tie parts them
    assert counts and all(a == b for a, b in counts), counts
    assert "rtkernels:" not in ours.log


@pytest.mark.gpu
def test_eagles_own_worker(start, tmp_path):
    """Its head has dummy weights, so it is nearly always wrong."""
    config = tiny(hidden_size=256, head_dim=128, num_hidden_layers=1).config
    config.architectures = ["LlamaForCausalLMEagle"]
    config.save_pretrained(head := tmp_path / "head")
    eagle = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": head}
    model, engine = start("grouped", TREE | eagle | {"speculative_draft_load_format": "dummy"})
    checked(model, engine, most_steps=4 * NEW_TOKENS)
    assert "rtkernels:" not in engine.log


def test_a_wrong_tree_is_noticed(start):
    model, engine = start("grouped", TREE | {"environment": {"PLANT_A_WRONG_TREE": "1"}})
    with pytest.raises(AssertionError, match="isn't plain decoding's"):
        checked(model, engine)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("window, soft cap", TREE), pytest.param("window, sinks", FAN | {"page_size": 4}, marks=pytest.mark.gpu)],
)
def test_windows_sinks_and_soft_caps(start, name, arguments):
    """gpt-oss has a pool for its windowed layers, with which SGLang's eager drafter takes only one step."""
    model, engine = start(name, arguments)
    checked(model, engine)
    assert "rtkernels:" not in engine.log


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shape"), [("grouped", TREE), ("mla", CHAIN)])
def test_an_fp8_cache_of_large_pages(start, name, shape):
    model, engine = start(name, shape | {"kv_cache_dtype": "fp8_e4m3", "page_size": 16})
    checked(model, engine, WITH_FP8)
    assert "rtkernels:" not in engine.log


def test_a_chain_on_large_pages_beside_another_prefill_backend(start):
    hybrid = {"prefill_attention_backend": "triton", "speculative_attention_mode": "decode", "page_size": 8}
    model, engine = start("grouped", CHAIN | hybrid)
    checked(model, engine)
    assert "rtkernels:" not in engine.log


def test_layers_that_we_cannot_serve_fall_back_and_say_so_once(start):
    model, engine = start("heads of 32", TREE)
    checked(model, engine)
    assert engine.log.count("rtkernels: SGLang's Triton kernel verifies the layers that have heads of 32") == 1
