"""--speculative-algorithm DDTREE in the real Engine, with a tiny drafter that half knows one text."""

from types import SimpleNamespace

import pytest
import torch

from rtkernels.generation import Generator
from tests.generation import dflash_cases as cases
from tests.generation.models import prompts
from tests.sglang.engines import ON_GPU, Engine, ask, logits_and_tokens, shortfall, steps

NEW_TOKENS, NODES, NEAR_TIE = 30, 24, 0.04


@pytest.fixture
def trained(tmp_path, request):
    """Of many texts, it takes that with the widest lead for each token, so that rounding keeps an Engine on it."""
    model = cases.target(hidden_size=256, initializer_range=0.1, head_dim=getattr(request, "param", 64)).bfloat16()
    model.save_pretrained(tmp_path / "target")
    output = model.float().generate(
        **prompts(*[4] * 200), max_new_tokens=NEW_TOKENS + cases.BLOCK, output_logits=True, return_dict_in_generate=True
    )
    leads = -torch.stack(output.logits[:NEW_TOKENS], 1).topk(2).values.diff()[..., 0]
    text = output.sequences[leads.amin(1).argmax()]

    config = cases.config_of("dflash", num_hidden_layers=1, hidden_size=256, num_key_value_heads=2)
    drafter = cases.random_drafter(config, 0.05)
    cases.train(drafter, model, text, first=3, steps=10)
    (tmp_path / "drafter").mkdir()
    folder = cases.publish(tmp_path / "drafter", config, drafter.state_dict())

    def start(name, calls, **arguments):
        paths = {"model_path": tmp_path / "target", "speculative_draft_model_path": folder}
        return Engine(tmp_path / name, calls, **paths | {"speculative_algorithm": "DDTREE"} | arguments)

    def steps_at(budget):
        """By our own generator, which has the same trees."""
        generator = Generator(model, drafter=folder, budget=budget)
        generator.generate(text[None, :4], max_new_tokens=NEW_TOKENS)
        return generator.stats.steps

    prompt, output = text[:4].tolist(), text[4 : 4 + NEW_TOKENS].tolist()
    return SimpleNamespace(model=model, prompt=prompt, output=output, start=start, steps_at=steps_at)


def test_batches_stop_tokens_and_sampling(trained):
    batch, stop = [[9, 8, 7, 6, 5, 4, 3], trained.prompt, [77]], trained.output[11]
    calls = [
        ask(batch, NEW_TOKENS),
        ask([trained.prompt], NEW_TOKENS, stop_token_ids=[stop]),
        ask([trained.prompt] * 4, 12, temperature=1.0),
    ]
    engine = trained.start("tree", calls, speculative_num_draft_tokens=NODES)
    greedy, (stopped,), sampled = engine.answers()

    assert greedy[1]["output_ids"] == trained.output and shortfall(trained.model, batch, greedy) < NEAR_TIE
    assert abs(steps(greedy[1]) - trained.steps_at(NODES - 1)) <= 1
    assert steps(greedy[1]) < trained.steps_at(cases.BLOCK - 1) < NEW_TOKENS / 1.5
    assert stopped["output_ids"] == trained.output[: trained.output.index(stop) + 1]

    logits, tokens = logits_and_tokens(trained.model, [trained.prompt] * 4, sampled)
    surprise = -logits.log_softmax(-1)
    mean, square = ((logits.softmax(-1) * surprise**power).sum(-1) for power in (1, 2))
    assert abs(surprise.gather(1, tokens).sum() - mean.sum()) < 4 * (square - mean**2).sum().sqrt()
    assert "rtkernels:" not in engine.log


@pytest.mark.gpu
def test_the_tree_accepts_at_least_what_dflashs_chain_does(trained):
    calls = [ask([trained.prompt], NEW_TOKENS)]
    tree = trained.start("tree", calls, page_size=16)
    chain = trained.start("chain", calls, speculative_algorithm="DFLASH", attention_backend="rtkernels")
    ((tree,),), ((chain,),) = tree.answers(), chain.answers()
    assert tree["output_ids"] == chain["output_ids"] == trained.output
    assert steps(tree) <= steps(chain) < NEW_TOKENS / 1.5


@pytest.mark.parametrize("trained", [32], indirect=True)
def test_tritons_kernel_gets_the_tree_where_ours_cannot_serve(trained):
    engine = trained.start("tree", [ask([trained.prompt], NEW_TOKENS)], speculative_num_draft_tokens=NODES)
    ((answer,),) = engine.answers()
    assert answer["output_ids"] == trained.output and "have heads of 32" in engine.log


@pytest.mark.skipif(ON_GPU, reason="the ranks are CPU processes")
def test_two_ranks_and_a_tree_smaller_than_the_block(trained):
    engine = trained.start(
        "ranks", [ask([trained.prompt], NEW_TOKENS)], tp_size=2, speculative_num_draft_tokens=4, page_size=4
    )
    ((answer,),) = engine.answers()
    assert answer["output_ids"] == trained.output and abs(steps(answer) - trained.steps_at(3)) <= 1
