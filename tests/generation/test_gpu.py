"""The captured loop, in bfloat16."""

import gc
import random
import signal
import warnings

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

import rtkernels as rk
from rtkernels.generation import Generator
from tests.generation.models import MODELS, prompts, tiny
from tests.generation.test_loop import Nonsense
from tests.generation.test_settings import Streamer, SumIsAMultiple

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch is built without CUDA")]

TOLERANCE = 0.05
"""How far an emitted token's logit may lie below the greatest, as a share of the row's range."""


def on_gpu(name="llama", dtype=torch.bfloat16, **changes):
    return tiny(name, dtype, "cuda", **{"initializer_range": 0.08} | changes)


def shortfalls(model, inputs, output):
    """Of each new token, under the unmodified model given the same history."""
    width, found = inputs["input_ids"].shape[1], []
    for row, mask in zip(output, inputs["attention_mask"], strict=True):
        text = row[width - mask.sum() :]
        logits = model(text[None]).logits[0, mask.sum() - 1 : -1].float()
        top = logits.amax(-1)
        found.append((top - logits.gather(1, row[width:, None])[:, 0]) / (top - logits.amin(-1)))
    return torch.cat(found)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_each_token_is_the_models_argmax(name):
    model, inputs = on_gpu(name), prompts(70, 5, 33, device="cuda")
    generator = Generator(model, budget=31, max_batch=4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", rk.RtkernelsWarning)  # as when a step can't be captured
        for _ in range(2):
            missed = shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=60))
            rerouted = 0.03 * any("expert" in key for key in MODELS[name])  # by a rounding error
            assert (missed > TOLERANCE).float().mean() <= rerouted and (missed == 0).float().mean() > 0.85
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
        generator.drafter.reset()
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


@torch.no_grad()
def test_out_of_memory_leaves_it_usable():
    model, inputs = on_gpu(max_position_embeddings=1 << 24, num_hidden_layers=1), prompts(*[9] * 64, device="cuda")
    generator = Generator(model, budget=3, max_batch=64)
    with pytest.raises(torch.OutOfMemoryError):
        generator.generate(**inputs, max_new_tokens=(1 << 24) - 100)
    assert shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=4)).max() <= TOLERANCE


@pytest.mark.parametrize("calls_before", [0, 1, 2], ids=["rehearsal", "check", "capture"])
@torch.no_grad()
def test_an_error_while_capturing_leaves_it_usable(calls_before):
    model, inputs = on_gpu(), prompts(9, device="cuda")
    generator = Generator(model, drafter=Nonsense(), budget=3)
    generator.drafter.fails_in = [None] * calls_before + [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        generator.generate(**inputs, max_new_tokens=20)
    assert shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=20)).max() <= TOLERANCE


@torch.no_grad()
def test_ctrl_c_at_any_moment_leaves_it_usable():
    model, inputs, rng = on_gpu(), prompts(9, device="cuda"), random.Random(0)
    generator, interrupted = Generator(model, budget=7), 0
    generator.generate(**inputs, max_new_tokens=2)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.02))
                generator.generate(**inputs, max_new_tokens=200, eos_token_id=1000 + turn)  # a new graph each time
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert interrupted and shortfalls(model, inputs, generator.generate(**inputs, max_new_tokens=20)).max() <= TOLERANCE
