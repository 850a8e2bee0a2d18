"""No tree, drafter or batch changes a bit of what a request gets. The oracle is plain decoding of each prompt alone."""

import random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

import rtkernels.torch as rkt
from rtkernels.generation import DFlashDrafter, Generator
from rtkernels.generation.engine import engine
from tests.generation import changes
from tests.generation.models import FUSED, MLA, assert_equals_generate, kept_table, prompts, tiny
from tests.generation.test_loop import Nonsense

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch is built without CUDA")
LENGTHS = (1, 15, 60, 100, 127, 129, 150, 1000, 2030, 2049, 2200)
"""Decoding from these crosses the boundaries of tiles, pages, chunks and strands."""
LARGE_EXPERTS = {"hidden_size": 2048, "n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}


def on_gpu(test):
    return pytest.mark.gpu(needs_cuda(test))


def model_of(name, dtype=torch.bfloat16, **more):
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "max_position_embeddings": 8192, "initializer_range": 0.04}
    return tiny(name, dtype, "cuda", **sizes | more)


def bits(generator, inputs, seed=0, **settings):
    """Each row's new tokens and their log-probs."""
    torch.manual_seed(seed)
    settings = {"max_new_tokens": 70, "return_dict_in_generate": True, "output_log_probs": True} | settings
    output = generator.generate(**inputs, **settings, use_cache=False)
    return list(
        zip(output.sequences[:, inputs["input_ids"].shape[1] :].tolist(), output.log_probs.tolist(), strict=True)
    )


def each_alone(model, inputs, cache_dtype=None, **settings):
    plain = Generator(model, budget=0, cache_dtype=cache_dtype)
    assert plain.exact
    rows = (tokens[mask.bool()][None] for tokens, mask in zip(*inputs.values(), strict=True))
    return [bits(plain, {"input_ids": row}, **settings)[0] for row in rows]


class Clairvoyant(Nonsense):
    """Random trees of wrong tokens, in each of which one scattered path knows some of the text to come."""

    max_depth = 64

    def __init__(self, texts, seed):
        self.texts, self.rng, self.shapes = texts, random.Random(seed), {}

    def prepare(self, budget):
        parents, depths, right, tip = [-1], [0], [True], 0
        for node in range(1, budget + 1):
            on_path = self.rng.random() < 0.6 and depths[tip] < self.max_depth
            parents.append(tip if on_path else self.rng.choice([i for i in range(node) if depths[i] < self.max_depth]))
            depths.append(depths[parents[-1]] + 1)
            right.append(on_path)
            tip = node if on_path else tip
        self.shapes[budget] = torch.tensor([parents, depths, right], device="cuda")
        return self

    def draft(self, requests, budget):
        parents, depths, right = self.shapes[budget]
        width, newest = min(requests.tokens.shape[1], self.texts.shape[1]), requests.lengths.clamp(min=0)[:, None]
        known = torch.arange(width, device="cuda") <= newest
        text = ((requests.tokens[:, None, :width] == self.texts[:, :width]) & known[:, None]).sum(-1).argmax(1)
        tokens = self.texts[text[:, None], (newest + depths).clamp(max=self.texts.shape[1] - 1)]
        return rkt.tree_from_parents(tokens + 1 - right, parents.expand_as(tokens).contiguous(), max_depth=64)


def whole_texts(inputs, wanted):
    rows = zip(*inputs.values(), wanted, strict=True)
    texts = [torch.cat([tokens[mask.bool()], tokens.new_tensor(new)]) for tokens, mask, (new, _) in rows]
    return torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)


@on_gpu
@pytest.mark.parametrize(
    ("name", "more"),
    [(name, {}) for name in FUSED | MLA if name != "youtu"]
    + [("llama", {"dtype": torch.float16, "head_dim": 96}), ("qwen3", {"head_dim": 256, "vocab_size": 2053})]
    + [("deepseek_v3, mla", LARGE_EXPERTS), ("qwen3", {"hidden_size": 2048, "intermediate_size": 6144})],
    ids=str,
)
def test_no_budget_drafter_or_batch_changes_a_bit(name, more):
    rng, model = random.Random(name), model_of(name, **more)
    inputs = prompts(*LENGTHS, *(rng.randint(1, 128) for _ in range(9)), device="cuda")
    wanted = each_alone(model, inputs)
    assert bits(Generator(model), inputs) == wanted
    assert bits(Generator(model, budget=rng.randint(1, 40), max_batch=rng.randint(2, 7)), inputs) == wanted
    budget = rng.choice([20, 130, 300])
    generator = Generator(model, drafter=Clairvoyant(whole_texts(inputs, wanted), 0).prepare(budget), budget=budget)
    assert bits(generator, inputs) == wanted and generator.stats.tokens_per_step > 5


@on_gpu
@pytest.mark.parametrize("name", ["qwen3", "mistral", "deepseek_v3, mla"])
def test_prompts_that_share_a_pass_get_the_bits_of_each_alone(name):
    rng, model = random.Random(0), model_of(name)
    lengths = [rng.randint(*span) for span in ((129, 256), (257, 500)) for _ in range(9)]
    inputs = prompts(256, 257, 512, 513, *lengths, device="cuda")
    assert bits(Generator(model), inputs, max_new_tokens=4) == each_alone(model, inputs, max_new_tokens=4)


@on_gpu
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3, mla"])
def test_samples_penalties_and_an_fp8_cache(name):
    model, inputs, fp8 = model_of(name), prompts(*LENGTHS, device="cuda"), torch.float8_e4m3fn
    settings = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 3}
    wanted = bits(Generator(model, budget=0, max_batch=1, cache_dtype=fp8), inputs, **settings)
    generator = Generator(model, drafter=kept_table("cuda"), budget=31, max_batch=5, cache_dtype=fp8)
    assert bits(generator, inputs, **settings) == wanted == bits(generator, inputs, **settings)


@on_gpu
@pytest.mark.parametrize("name", ["qwen3", "deepseek_v3, mla"])
def test_a_request_that_gave_way_gets_the_same_bits(name, monkeypatch):
    model, inputs, admitted = model_of(name), prompts(300, 200, 100, 5, device="cuda"), []
    wanted, generator = each_alone(model, inputs, max_new_tokens=600), Generator(model, budget=7)
    monkeypatch.setattr(engine.Engine, "_allowance", lambda self, _: 24 * self.cache.pools[None].page_bytes)
    monkeypatch.setattr(engine.Batch, "admit", lambda *args, admit=engine.Batch.admit: admitted.append(admit(*args)))
    assert bits(generator, inputs, max_new_tokens=600) == wanted and len(admitted) > 4


@on_gpu
def test_where_the_host_chooses():
    model, inputs = model_of("llama", vocab_size=32001), prompts(40, 9, 200, 3, device="cuda")
    assert bits(Generator(model), inputs, output_scores=True) == each_alone(model, inputs, output_scores=True)


@on_gpu
def test_dflash_with_equal_prompts():
    cases = pytest.importorskip("tests.generation.dflash_cases")
    model, config = cases.target(dtype=torch.bfloat16, device="cuda"), cases.config_of("dflash")
    inputs = {name: one[[0, 0, 1, 1]] for name, one in prompts(150, 64, device="cuda").items()}
    drafter = DFlashDrafter(config, model, weights=cases.random_drafter(config).state_dict())
    assert bits(Generator(model, drafter=drafter, budget=15), inputs) == each_alone(model, inputs)


@on_gpu
def test_exact_is_false_where_it_would_not_hold():
    generator = Generator(model := model_of("llama"))
    assert generator.exact and not Generator(model_of("granite")).exact
    changes.hook_a_projection(model)
    generator.generate(**prompts(3, device="cuda"), max_new_tokens=1)
    assert generator.path == "fused" and not generator.exact


def test_the_cpu_is_not_exact_and_takes_any_vocabulary():
    generator = Generator(tiny(vocab_size=123))
    assert_equals_generate(generator, prompts(9, 4), max_new_tokens=20)
    assert generator.path == "fused" and not generator.exact
