"""DeepSeek-V4, whose attention sees a window and entries that pool groups of tokens."""

import pytest

torch = pytest.importorskip("torch")

from rtkernels.generation import Generator, UnsupportedModelError
from rtkernels.generation.engine import engine, runner
from tests.generation.models import assert_equals_generate, kept_table, prompts, tiny


@pytest.fixture(scope="module")
def model():
    model = tiny("deepseek_v4")
    model.lm_head.weight.data *= 10  # so that the drafter is sure enough to go deep
    return model


def alone(model, inputs, **settings):
    """Older transformers pools a batch's padding with its text."""
    rows = (tokens[mask.bool()][None] for tokens, mask in zip(*inputs.values(), strict=True))
    texts = (model.generate(row, attention_mask=torch.ones_like(row), **settings)[0, row.shape[1] :] for row in rows)
    return [text.tolist() for text in texts]


def test_deep_branches_cross_groups_while_the_indexer_leaves_entries_out(model):
    generator = Generator(model, drafter=kept_table(), budget=24)
    for _ in range(2):
        assert_equals_generate(generator, prompts(37), max_new_tokens=40)
    assert generator.stats.tokens_per_step > 4


@pytest.mark.exhaustive
def test_long_prompts_twins_and_rows_that_are_refilled(model, monkeypatch):
    monkeypatch.setattr(runner, "CHUNK", 270)
    inputs = {name: one[[0, 1, 0, 2, 3, 2]] for name, one in prompts(301, 1, 6, 64).items()}
    output = Generator(model, budget=5, max_batch=3).generate(**inputs, max_new_tokens=9)
    assert output[:, 301:].tolist() == alone(model, inputs, max_new_tokens=9)


@pytest.mark.exhaustive
def test_requests_give_way_when_memory_is_short(model, monkeypatch):
    generator, admitted, inputs = Generator(model, budget=3), [], prompts(9, 5)
    monkeypatch.setattr(engine.Engine, "_allowance", lambda self, _: 2.6 * self.cache.bytes_for(0, 64))
    monkeypatch.setattr(engine.Batch, "admit", lambda *args, admit=engine.Batch.admit: admitted.append(admit(*args)))
    assert generator.generate(**inputs, max_new_tokens=70)[:, 9:].tolist() == alone(model, inputs, max_new_tokens=70)
    assert len(admitted) > 2


def test_the_cache_grows_by_entries_and_not_by_tokens(model):
    cache = engine.Cache(Generator(model)._engine.target.layers, torch.float32, model.device)
    growth = cache.bytes_for(2 << 16, 2 << 16) - cache.bytes_for(1 << 16, 1 << 16)
    assert growth == (1 << 16) * 4 * ((512 + 128) // 4 + 512 // 16)


def test_what_we_cannot_follow_is_refused():
    with pytest.raises(UnsupportedModelError, match="its heads aren't 512 wide"):
        Generator(tiny("deepseek_v4", head_dim=256))
    with pytest.raises(ValueError, match="cache_dtype can't be fp8"):
        Generator(model := tiny("deepseek_v4"), cache_dtype=torch.float8_e4m3fn)
    model.model.layers[1].self_attn.compressor.kv_norm.register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedModelError, match="DeepseekV4RMSNorm has a hook"):
        Generator(model)
    model.model.layers[1].self_attn.compressor.kv_norm = torch.nn.RMSNorm(512)
    with pytest.raises(UnsupportedModelError, match="a RMSNorm is not one of its own classes"):
        Generator(model)


def test_a_hook_on_the_queries_input_does_not_reach_the_compressor():
    model = tiny("deepseek_v4")
    model.model.layers[2].self_attn.q_a_proj.register_forward_pre_hook(lambda _, args: -args[0])
    assert_equals_generate(Generator(model, budget=0), prompts(40), max_new_tokens=4)
