"""The captured loop, in bfloat16."""

import copy
import gc
import warnings
import weakref

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

import rtkernels as rk
from rtkernels.generation import Generator
from tests.generation.models import MODELS, kept_table, prompts, tiny
from tests.generation.test_loop import Nonsense
from tests.generation.test_settings import Streamer, SumIsAMultiple

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch is built without CUDA")]

TOLERANCE = 0.05
"""How far an emitted token's logit may lie below the greatest, as a share of the row's range."""


def on_gpu(name="llama", dtype=torch.bfloat16, **changes):
    return tiny(name, dtype, "cuda", **{"initializer_range": 0.08} | changes)


def shortfalls(model, inputs, output, chooser=None):
    """Of each new token, or of the one that `chooser` would pick, under `model` given the same history."""
    width, found = inputs["input_ids"].shape[1], []
    for row, mask in zip(output, inputs["attention_mask"], strict=True):
        text, new = row[width - mask.sum() :], slice(mask.sum() - 1, -1)
        logits = model(text[None]).logits[0, new].float()
        top, tokens = logits.amax(-1), chooser(text[None]).logits[0, new].argmax(-1) if chooser else row[width:]
        found.append((top - logits.gather(1, tokens[:, None])[:, 0]) / (top - logits.amin(-1)))
    return torch.cat(found)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_tokens_are_as_near_float32s_argmax_as_transformers_own(name):
    model, inputs = on_gpu(name), prompts(70, 5, 33, device="cuda")
    generator, in_float32 = Generator(model, drafter=kept_table("cuda"), budget=31), copy.deepcopy(model).float()
    with warnings.catch_warnings():
        warnings.simplefilter("error", rk.RtkernelsWarning)  # as when a step can't be captured
        for _ in range(2):
            output = generator.generate(**inputs, max_new_tokens=60)
            ours, theirs = (shortfalls(in_float32, inputs, output, chooser) for chooser in (None, model))
            rerouted = 5 * any("expert" in key for key in MODELS[name])  # by a rounding error
            assert (ours > TOLERANCE).sum() <= 2 * (theirs > TOLERANCE / 2).sum() + rerouted
            assert (ours > 0).sum() <= 2 * (theirs > 0).sum() + 10
    assert generator.stats.tokens_per_step > 1.5


@pytest.mark.parametrize(
    "arguments", [{"budget": 0}, {"budget": "auto"}, {"budget": 200}, {"cache_dtype": torch.float8_e4m3fn}]
)
@torch.no_grad()
def test_other_budgets_and_caches(arguments):
    model, inputs = on_gpu(dtype=torch.float16), prompts(70, 1, device="cuda")
    output = Generator(model, max_batch=2, **arguments).generate(**inputs, max_new_tokens=100)
    assert output.shape == (2, 170) and output.is_cuda
    assert shortfalls(model, inputs, output).max() <= TOLERANCE * (3 if "cache_dtype" in arguments else 1)


@torch.no_grad()
def test_every_setting_at_once_in_one_graph():
    model, inputs, streamer = on_gpu(), prompts(20, 20, device="cuda"), Streamer()
    settings = {"do_sample": True, "top_k": 5, "top_p": 0.99, "min_p": 0.01, "min_new_tokens": 8, "eos_token_id": 3}
    settings |= {"repetition_penalty": 1.01, "presence_penalty": 0.01, "suppress_tokens": list(range(60, 120))}
    settings |= {"max_new_tokens": 30, "output_log_probs": True, "return_dict_in_generate": True}
    generator, outputs = Generator(model, budget=15, max_batch=2), []
    for criteria in ([], [SumIsAMultiple()]):
        torch.manual_seed(0)
        streamer.calls.clear()
        outputs.append(generator.generate(**inputs, **settings, stopping_criteria=criteria, streamer=streamer))
        new = outputs[-1].sequences[:, 20:]
        assert streamer.calls[1:] == [*new.T.tolist(), "end"] and new.max() < 60 and (new[:, :8] != 3).all()
    logits = model(outputs[0].sequences).logits[:, 19:27, :60].float()
    logits[..., 3] = -torch.inf
    wanted = logits.log_softmax(-1).gather(2, outputs[0].sequences[:, 20:28, None])[..., 0]
    torch.testing.assert_close(outputs[0].log_probs[:, :8], wanted, atol=0.15, rtol=0)
    assert torch.equal(outputs[1].sequences[:, 20], outputs[0].sequences[:, 20])


def test_float32_is_refused():
    with pytest.raises(ValueError, match=r"load it with dtype=torch\.bfloat16"):
        Generator(on_gpu(dtype=torch.float32))


@torch.no_grad()
def test_a_step_that_waits_runs_without_a_graph():
    class Waits(Nonsense):
        def learn(self, requests, tree, output, accepted):
            accepted.counts.tolist()

    model, inputs = on_gpu(), prompts(9, device="cuda")
    with pytest.warns(rk.RtkernelsWarning, match="waits for the GPU at .*test_gpu.py"):
        output = Generator(model, drafter=Waits(), budget=3).generate(**inputs, max_new_tokens=20)
    assert shortfalls(model, inputs, output).max() <= TOLERANCE


def test_memory_is_flat_over_1000_calls():
    generator, marks = Generator(on_gpu(), max_batch=2), []
    for calls in (40, 1000):
        for call in range(calls):
            generator.generate(**prompts(*[1 + call % 20] * (1 + call // 20 % 2), device="cuda"), max_new_tokens=4)
        gc.collect()
        marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), len(gc.get_objects())))
    assert marks[1][0] == marks[0][0] and marks[1][1] <= marks[0][1] + (2 << 20) and marks[1][2] < marks[0][2] + 1000


@pytest.mark.parametrize("name", ["qwen2", "gpt_oss", "deepseek_v3, mla"])
@torch.no_grad()
def test_many_prompts_and_long_ones(name):
    model, inputs = on_gpu(name), prompts(4500, 2049, 700, *range(1, 60, 3), device="cuda")
    generator = Generator(model, max_batch=8)
    for _ in range(2):
        missed = shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=40))
        assert (missed > TOLERANCE).float().mean() <= 0.03 * (name != "qwen2")


@pytest.mark.parametrize("budget", [0, 15])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_float16_experts_are_captured(name, budget):
    experts = {"num_experts" if name == "qwen3_moe" else "num_local_experts": 8}
    model, inputs = on_gpu(name, torch.float16, **experts), prompts(20, device="cuda")
    generator = Generator(model, budget=budget)
    with warnings.catch_warnings():
        warnings.simplefilter("error", rk.RtkernelsWarning)
        missed = shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=60))
    assert generator.stats.captures and (missed > TOLERANCE).float().mean() <= 0.03


def test_new_lengths_and_stop_tokens_need_no_new_graph():
    generator = Generator(on_gpu())
    generator.generate(**prompts(5, device="cuda"), max_new_tokens=40)
    for length in (1, 33, 300, 1001, 1900):
        generator.generate(**prompts(length, device="cuda"), max_new_tokens=20, eos_token_id=length)
        assert generator.stats.captures == 0


def test_the_cache_goes_back_after_a_call_and_with_the_generator():
    model = on_gpu(num_key_value_heads=4, head_dim=256, num_hidden_layers=8)
    generator = Generator(model, budget=3)
    generator.generate(**prompts(40_000, device="cuda"), max_new_tokens=2)
    assert 40_000 * 32768 < generator.stats.cache_bytes < 1.05 * 40_000 * 32768
    assert generator._engine.cache.nbytes <= 256 << 20
    torch.cuda.empty_cache()
    reserved, arena = (
        torch.cuda.memory_reserved(),
        weakref.ref(generator._engine.cache.pools[None].memory._memory._arena),
    )
    del generator
    gc.collect()
    torch.cuda.empty_cache()
    assert arena() is None and torch.cuda.memory_reserved() < reserved - (100 << 20)


@pytest.mark.parametrize("calls_before", [0, 1], ids=["rehearsal", "capture"])
@torch.no_grad()
def test_an_error_while_capturing_leaves_it_usable(calls_before):
    model, inputs = on_gpu(), prompts(9, device="cuda")
    generator = Generator(model, drafter=Nonsense(), budget=3)
    generator.drafter.fails_in = [None] * calls_before + [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        generator.generate(**inputs, max_new_tokens=20)
    assert shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=20)).max() <= TOLERANCE
