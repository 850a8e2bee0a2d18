"""Any number of prompts: rows that refill, pack and give way, and the pages that they hold."""

import random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

from rtkernels.generation import Generator, RecyclingDrafter
from rtkernels.generation.engine import engine, prefiller
from rtkernels.generation.state.memory import PAGE_SIZE, Row
from rtkernels.generation.state.pool import PagePool
from tests.generation.models import VOCAB, assert_equals_generate, kept_table, prompts, tiny

ENDINGS = {"max_new_tokens": 48, "eos_token_id": [3, 4, 5, 6]}


def uneven(count, most=90):
    rng = random.Random(count)
    return prompts(*(rng.choice([rng.randint(1, 9), rng.randint(1, most)]) for _ in range(count)))


@pytest.mark.parametrize(
    ("name", "max_batch"), [("llama", None), ("qwen2", 3), ("gpt_oss", 8), ("deepseek_v3, mla", 5)]
)
def test_many_prompts_equal_generate(name, max_batch, in_flight):
    generator = Generator(tiny(name), drafter=kept_table(), budget=5, max_batch=max_batch)
    for _ in range(2):
        assert_equals_generate(generator, uneven(13), **ENDINGS)
    assert generator.stats.tokens_per_step > 1.5


def test_a_pass_of_prompts_leaves_enough_for_the_next(llama, monkeypatch):
    passes, aim = [], engine.Batch.aim
    monkeypatch.setattr(prefiller, "_GROUP_TOKENS", 10 * 32)
    monkeypatch.setattr(engine.Batch, "aim", lambda *args: (passes.append(len(args[1])), aim(*args)))
    assert_equals_generate(Generator(llama), prompts(*range(4, 30)), max_new_tokens=2)
    assert passes == [10, 8, 8]


def test_finished_rows_are_refilled(llama):
    generator, inputs = Generator(llama, budget=0, max_batch=4), uneven(24, 20)
    generator.generate(**inputs, **ENDINGS)
    assert generator.stats.tokens < 0.75 * 24 * 48  # many end early
    assert generator.stats.steps - 24 > 0.9 * 4 * generator.stats.passes


def test_a_rows_samples_do_not_depend_on_the_others_or_on_when_it_ran(llama, in_flight):
    def sample(rows, max_batch):
        torch.manual_seed(3)
        inputs = {name: tensor[:rows] for name, tensor in uneven(16).items()}
        settings = {"do_sample": True, "presence_penalty": 0.5, "min_new_tokens": 3, **ENDINGS, "max_new_tokens": 70}
        output = Generator(llama, max_batch=max_batch).generate(**inputs, **settings)
        return [row[row > 0].tolist() for row in output]

    assert sample(16, None)[:5] == sample(16, 3)[:5] == sample(5, 1)


@pytest.mark.parametrize("exact", [False, True])
def test_requests_give_way_when_the_cache_is_full(in_flight, exact, monkeypatch):
    model, inputs, prefills = tiny("qwen2"), prompts(30, 20, 10, 5), []
    page_bytes = PAGE_SIZE * 2 * 2 * 64 * 4
    monkeypatch.setattr(engine.Engine, "_allowance", lambda *_: 13 * page_bytes)
    monkeypatch.setattr(engine.Batch, "admit", lambda *args, admit=engine.Batch.admit: prefills.append(admit(*args)))
    generator = Generator(model, budget=3)
    generator._engine.target.exact = exact  # as on a GPU, where a text is then prefilled again in short chunks
    assert_equals_generate(generator, inputs, max_new_tokens=170, repetition_penalty=1.1, suppress_tokens=[0])
    assert len(prefills) > 4 and sum(pool.pages for pool in generator._engine.cache.pools.values()) <= 14


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize("width", [2048, 4096])
def test_a_text_grows_through_the_widths_of_the_block_table(width, budget, in_flight):
    model = tiny(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, sliding_window=9, name="mistral")
    generator = Generator(model, drafter=RecyclingDrafter(VOCAB, device="cpu", slots=64, max_depth=3), budget=budget)
    output = generator.generate(**prompts(width - 17), max_new_tokens=30, suppress_tokens=list(range(1, VOCAB)))
    assert output.shape == (1, width + 13)


def test_criteria_stop_requests_while_others_wait(llama):
    generator, criteria = (
        Generator(llama, budget=0, max_batch=2),
        [lambda tokens, _: tokens[:, 0] * 0 + tokens.shape[1] > 26],
    )
    assert_equals_generate(generator, prompts(7, 5, 3, 3), max_new_tokens=10**6, stopping_criteria=criteria)
    assert generator.stats.passes < 2 * 32


@pytest.mark.parametrize("max_batch", [None, 3])
@pytest.mark.parametrize("name", ["qwen2", "deepseek_v3, mla"])
def test_equal_prompts_are_prefilled_once(name, max_batch, in_flight, monkeypatch):
    model, prefilled = tiny(name), []
    aim = engine.Batch.aim
    monkeypatch.setattr(engine.Batch, "aim", lambda *args: (prefilled.extend(map(len, args[2])), aim(*args)))
    settings = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 12, "return_dict_in_generate": True}
    output = Generator(model, max_batch=max_batch).generate(**prompts(128, 70), **settings, output_log_probs=True)
    assert prefilled == [128, 70] and len(output.sequences.unique(dim=0)) == 8
    for row, log_probs in zip(output.sequences, output.log_probs, strict=True):
        text = row[row.ne(0).int().argmax() :]
        wanted = model(text[None]).logits[0, -13:-1].log_softmax(-1).gather(1, text[-12:, None])[:, 0]
        torch.testing.assert_close(log_probs, wanted, atol=1e-3, rtol=0)


def test_memory_follows_the_tokens_held():
    generator = Generator(tiny("qwen2", num_attention_heads=1, num_key_value_heads=1), budget=3)
    output = generator.generate(**prompts(4200, *[5] * 7), max_new_tokens=10**6, eos_token_id=list(range(0, 120, 3)))
    full, sliding = (pool.pages for pool in generator._engine.cache.pools.values())
    assert [batch.length for batch in generator._engine._batches.values()] == [32768]
    assert output.shape[1] < 4230 and full <= 67 + 7 and sliding <= 2048 // PAGE_SIZE + 2


@pytest.mark.parametrize("window", [None, 100])
def test_no_page_is_held_twice_or_lost(window):
    rng, pool, spans = random.Random(0), PagePool(window, [Row((8,), torch.float32)], torch.device("cpu")), {}
    pool.start(table := torch.empty(5, 64, dtype=torch.int32), 5)
    most = 0
    for _ in range(400):
        row, idle = rng.randrange(5), sorted({*range(5)} - spans.keys())
        if (start := spans.get(row, (0, 0))[0] + rng.randrange(150)) > 2000 or rng.random() < 0.05:
            pool.free(row)
            spans.pop(row, None)
        elif row in spans and idle and rng.random() < 0.2:
            pool.move(row, idle[0])
            spans[idle[0]] = spans.pop(row)
        else:
            spans[row] = start, start + rng.randint(1, 200)
            pool.hold(row, *spans[row])
        pool.publish()
        seen = {row: torch.arange(max(start - (window or 10**6) + 1, 0), end) for row, (start, end) in spans.items()}
        pages = [page for row, tokens in seen.items() for page in table[row, (tokens // PAGE_SIZE).unique()].tolist()]
        most = max(most, len(pages))
        assert len(set(pages)) == len(pages) and all(0 <= page < pool.pages for page in pages) and pool.pages == most
