"""transformers' cache is taken, updated and returned."""

import copy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5")

from rtkernels.generation import Generator
from rtkernels.generation.engine.batch import Batch
from rtkernels.generation.models.interface import CACHE
from tests.generation.models import kept_table, prompts, tiny
from tests.generation.test_settings import SumIsAMultiple

CACHES = {
    "by config": lambda model: transformers.DynamicCache(config=model.config),
    "bare": lambda model: transformers.DynamicCache(),
    "static": lambda model: transformers.StaticCache(model.config, max_cache_len=256),
}
RETURNED = {"return_dict_in_generate": True}


def next_turn(inputs, sequences, added=5):
    tokens = torch.cat([sequences, torch.arange(10, 10 + added).expand(len(sequences), -1).to(sequences)], 1)
    mask = inputs["attention_mask"]
    return {
        "input_ids": tokens,
        "attention_mask": torch.nn.functional.pad(mask, (0, tokens.shape[1] - mask.shape[1]), value=1),
    }


def assert_same_cache(ours, theirs, mask):
    """Of the columns that aren't masked."""
    width = int(theirs.get_seq_length())
    assert ours.get_seq_length() == width
    mask = torch.nn.functional.pad(mask, (0, width - mask.shape[1]), value=1).bool()
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        for a, b in [(one.keys, other.keys), (one.values, other.values)] * (other.keys is not None):
            kept = mask[:, -b.shape[2] :]
            a, b = (each.transpose(1, 2)[:, : kept.shape[1]][kept] for each in (a, b))
            torch.testing.assert_close(a, b, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lengths", [(70,), (70, 3, 20)], ids=["alone", "padded"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(("qwen2", kind) for kind in CACHES),
        *(
            (name, "by config")
            for name in ["llama, narrow heads", "gpt2", "gpt_oss", "deepseek_v2, mla", "deepseek_v3, mla"]
        ),
        *((name, "by config") for name in ["gemma4_text", "llama4_text", "mistral4"]),
    ],
)
def test_one_cache_goes_back_and_forth(name, kind, lengths):
    model, inputs = tiny(name), prompts(*lengths)
    generator = Generator(model, drafter=kept_table(), max_batch=2)
    ours, theirs = CACHES[kind](model), CACHES[kind](model)
    for generate in (generator.generate, generator.generate, model.generate, generator.generate):
        settings = {"max_new_tokens": 14, "eos_token_id": list(range(3, 12)), **inputs}
        wanted = model.generate(**settings, **{CACHE: theirs})
        assert generate(**settings, **{CACHE: ours}).tolist() == wanted.tolist()
        assert_same_cache(ours, theirs, inputs["attention_mask"])
        inputs = next_turn(inputs, wanted)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_new_tokens": 1},
        {"no_repeat_ngram_size": 2},
        {"stopping_criteria": [SumIsAMultiple()], "max_new_tokens": 90},
    ],
)
def test_a_cache_is_returned(settings):
    model, inputs = tiny("qwen2"), prompts(20, 20, 5)
    settings = {"max_new_tokens": 20, "eos_token_id": list(range(3, 12)), **RETURNED, **settings}
    ours, theirs = Generator(model).generate(**inputs, **settings), model.generate(**inputs, **settings)
    assert ours.sequences.equal(theirs.sequences)
    assert_same_cache(ours[CACHE], theirs[CACHE], inputs["attention_mask"])


def test_no_cache_is_returned_where_none_is_wanted_or_it_would_be_large(llama):
    settings = {"max_new_tokens": 2, **RETURNED}
    assert CACHE not in Generator(llama).generate(**prompts(5), **settings, use_cache=False)
    assert CACHE not in Generator(llama, max_batch=1).generate(**prompts(5, 4), **settings)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@pytest.mark.parametrize("only_new", [False, True])
def test_a_turn_costs_only_its_new_tokens(llama, name, only_new, monkeypatch):
    generator, inputs, prefilled, aim = Generator(llama), prompts(100), [], Batch.aim
    first = generator.generate(**inputs, max_new_tokens=5, **RETURNED)
    inputs = next_turn(inputs, first.sequences)
    inputs["input_ids"] = inputs["input_ids"][:, -6 if only_new else 0 :]
    wanted = llama.generate(**inputs, max_new_tokens=9, repetition_penalty=1.5, **{CACHE: copy.deepcopy(first[CACHE])})
    monkeypatch.setattr(Batch, "aim", lambda *args: (prefilled.extend(args[2]), aim(*args)))
    got = generator.generate(**inputs, max_new_tokens=9, repetition_penalty=1.5, **{name: first[CACHE]})
    assert got.equal(wanted) and prefilled == [range(104, 110)]


def test_a_second_turn_may_be_padded_in_the_middle(llama):
    first = llama.generate(**prompts(9, 4), max_new_tokens=3, **RETURNED)
    inputs = next_turn(prompts(9, 4), first.sequences)
    inputs["attention_mask"][0, 11:15] = 0
    wanted = llama.generate(**inputs, max_new_tokens=9, **{CACHE: copy.deepcopy(first[CACHE])})
    assert Generator(llama).generate(**inputs, max_new_tokens=9, **{CACHE: first[CACHE]}).equal(wanted)


def test_a_cache_that_does_not_suit_is_refused_and_left_alone(llama):
    cache = llama.generate(**prompts(9), max_new_tokens=1, **RETURNED)[CACHE]
    for model, inputs, message in [
        (llama, prompts(9), "holds 9 tokens"),
        (llama, prompts(12, 12), "isn't this model's for 2 prompts"),
        (tiny(num_key_value_heads=1), prompts(12), "isn't this model's"),
        (tiny("deepseek_v3"), prompts(12), "caches something other than its keys and values"),
    ]:
        with pytest.raises(ValueError, match=message):
            Generator(model).generate(**inputs, max_new_tokens=3, **{CACHE: cache})
    assert cache.get_seq_length() == 9
    with pytest.raises(ValueError, match="may have to hold 308 tokens"):
        Generator(llama).generate(**prompts(9), max_new_tokens=300, **{CACHE: CACHES["static"](llama)})


@pytest.mark.parametrize("embedded", [False, True])
def test_what_the_caller_made_in_inference_mode_can_be_changed(llama, embedded):
    @torch.inference_mode()
    def call(generate):
        cache, calls, inputs = CACHES["static"](llama), torch.zeros(2), prompts(12)
        llama(inputs["input_ids"][:, :5], **{CACHE: cache})
        if embedded:
            inputs["inputs_embeds"] = llama.get_input_embeddings()(inputs.pop("input_ids"))
        settings = {
            "logits_processor": [lambda _, scores: scores.roll(int(calls[0].add_(1)), 1)],
            "stopping_criteria": [lambda *_: calls[1].add_(1) > 5],
        }
        output = generate(**inputs, **settings, max_new_tokens=9, do_sample=True, top_k=1, **{CACHE: cache})
        return output.tolist(), calls.tolist(), int(cache.get_seq_length())

    generator = Generator(llama)
    assert call(generator.generate) == call(llama.generate)
    assert generator.generate(**prompts(7), max_new_tokens=5).equal(llama.generate(**prompts(7), max_new_tokens=5))


def test_a_cache_that_runs_out_of_memory_is_left_as_it_was(monkeypatch):
    generator, cache, inputs = Generator(model := tiny()), transformers.DynamicCache(), prompts(4)
    inputs = next_turn(inputs, generator.generate(**inputs, max_new_tokens=1, **{CACHE: cache}))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cache.layers[1], "update", mock.Mock(side_effect=torch.OutOfMemoryError))
        generator.generate(**inputs, max_new_tokens=3, **{CACHE: cache})
    output = generator.generate(**inputs, max_new_tokens=3, cache=cache, past_key_values=None)
    assert output.equal(model.generate(**inputs, max_new_tokens=3)) and cache.get_seq_length() == 12


def test_embeddings_of_only_the_new_tokens_leave_the_cache_alone():
    generator, cache = Generator(tiny()), transformers.DynamicCache()
    generator.generate(**prompts(4), max_new_tokens=1, **{CACHE: cache})
    inputs = {"inputs_embeds": torch.randn(1, 5, 64), "attention_mask": torch.arange(9).ne(1).long()[None]}
    with pytest.raises(ValueError, match="attention_mask has shape"):
        generator.generate(**inputs, max_new_tokens=2, **{CACHE: cache})
    assert cache.get_seq_length() == 4
