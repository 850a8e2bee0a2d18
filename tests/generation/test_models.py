"""Which models take which path, and that each decodes as it does by itself."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5")

from rtkernels.generation import Generator, UnsupportedModelError
from tests.generation.hub import downloaded
from tests.generation.models import FUSED, MLA, MODELS, prompts, tiny


@pytest.mark.parametrize("name", MODELS)
def test_greedy_output_equals_generate(name):
    """The second call finds its text in the table, so deep paths are accepted and compacted, well past any window."""
    model, inputs = tiny(name), prompts(20, 5)
    wanted = model.generate(**inputs, max_new_tokens=30)
    generator = Generator(model, budget=15, max_batch=2)
    assert generator.path == ("fused" if name in FUSED else "mla" if name in MLA else "general"), generator
    for _ in range(2):
        assert torch.equal(generator.generate(**inputs, max_new_tokens=30), wanted)
    assert generator.stats.tokens == 60 and generator.stats.tokens_per_step > 2
    assert torch.equal(model.generate(**inputs, max_new_tokens=30), wanted)


def test_a_real_model():
    name = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": "Write a Python function that adds two numbers, and a test for it."}]
    inputs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    wanted, generator = model.generate(**inputs, max_new_tokens=48), Generator(model, budget=15)
    assert torch.equal(model.generate(**inputs, max_new_tokens=48, custom_generate=generator), wanted)
    assert generator.path == "fused" and generator.stats.tokens_per_step > 1.15


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("mamba", {}, "recurrent|linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("llama4_text", {"attention_chunk_size": 16, "intermediate_size_mlp": 32, "num_local_experts": 2}, "chunked"),
        (
            "llama4_text",
            {"layer_types": ["full_attention"] * 2, "intermediate_size_mlp": 32, "num_local_experts": 2},
            "attn_temp",
        ),
        ("bloom", {}, "attention interface"),
        ("llama", {"head_dim": 320}, "heads are 320 wide"),
        ("llama", {"dtype": torch.float64}, "it is torch.float64"),
    ],
)
def test_a_model_that_would_decode_wrongly_is_refused(name, changes, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        Generator(tiny(name, **changes))


def test_tokens_that_meet_outside_attention_are_found():
    model = tiny()
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: args[0] + 0.1 * args[0].roll(1, 1))
    with pytest.raises(UnsupportedModelError, match="depends on more than attention and position_ids"):
        Generator(model)


def test_dropout_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"call model.eval\(\)"):
        Generator(tiny("gpt2").train())


@pytest.mark.parametrize("part", ["up_proj", "act_fn"])
def test_a_hook_is_not_fused_away(part):
    model, inputs = tiny(), prompts(9)
    getattr(model.model.layers[0].mlp, part).register_forward_hook(lambda _, args, out: out.clamp(max=2))
    generator = Generator(model)
    assert generator.path == "general" and generator.path_reason.endswith("has a hook")
    assert torch.equal(generator.generate(**inputs, max_new_tokens=20), model.generate(**inputs, max_new_tokens=20))


def test_a_multimodal_model_generates_from_text():
    text = tiny("gemma3_text").config.to_dict()
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 28,
        "patch_size": 14,
    }
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, initializer_range=0.15
    )
    model, inputs = transformers.Gemma3ForConditionalGeneration(config).eval(), prompts(20)
    assert torch.equal(
        Generator(model).generate(**inputs, max_new_tokens=20), model.generate(**inputs, max_new_tokens=20)
    )


def test_a_window_that_only_transformers_cache_applies_limits_the_length():
    assert Generator(tiny(sliding_window=9)).max_length == 9


def test_a_model_made_in_inference_mode_and_called_under_autocast():
    with torch.inference_mode():
        model, inputs = tiny(), prompts(9)
    wanted = model.generate(**inputs, max_new_tokens=9)
    with torch.autocast("cpu"):
        assert torch.equal(Generator(model).generate(inputs=inputs["input_ids"], max_new_tokens=9), wanted)
    assert torch.equal(model.generate(**inputs, max_new_tokens=9), wanted)


def test_merged_weights_are_held_once_and_still_save(tmp_path):
    def held(model):
        return {one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in model.parameters()}

    model = tiny("llama, biases, tied")
    before, weights = held(model), {name: one.clone() for name, one in model.state_dict().items()}
    first = Generator(model)
    merged = held(model)
    assert len(merged) < len(before) and sum(merged.values()) == sum(before.values())
    assert first._target.qkv[0].weight.data_ptr() in merged
    Generator(model)
    assert held(model) == merged

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_are_used(assign):
    model, inputs = tiny(), prompts(9)
    generator = Generator(model)
    old = generator.generate(**inputs, max_new_tokens=12)
    model.load_state_dict({name: one.flip(0) for name, one in model.state_dict().items()}, assign=assign)
    new = generator.generate(**inputs, max_new_tokens=12)
    assert torch.equal(new, model.generate(**inputs, max_new_tokens=12)) and not torch.equal(new, old)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3, mla"])
def test_an_fp8_cache_stays_close(name):
    model, inputs = tiny(name, initializer_range=0.05), prompts(20)
    generator = Generator(model, cache_dtype=torch.float8_e4m3fn)
    output = generator.generate(**inputs, max_new_tokens=20, output_log_probs=True, return_dict_in_generate=True)
    exact = model(output.sequences).logits[:, 19:-1].log_softmax(-1).gather(2, output.sequences[:, 20:, None])
    assert 1e-4 < (output.log_probs - exact[..., 0]).abs().max() < 0.2
