import warnings

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from examples.own_drafter import PromptLookup
from rtkernels import RtkernelsWarning
from rtkernels.generation import Generator, Requests
from tests.generation.models import prompts, tiny


def test_it_copies_what_followed_the_longest_match():
    tokens = torch.tensor([[1, 2, 3, 4, 9, 2, 5, 1, 2, 0], [7, 8, 6, 8, 0, 0, 0, 0, 0, 0], [5] * 10, [-3] * 10]).int()
    tree = PromptLookup().draft(Requests(tokens, torch.tensor([8, 3, 0, -1]).int(), torch.zeros(4)), 20)
    assert tree.tokens[:3, :5].tolist() == [[2, 3, 4, 9, 2], [8, 6, 8, 6, 8], [5] * 5]
    assert tree.sizes.tolist() == [17] * 4 and not tree.status.any()


def test_the_output_equals_generates(llama):
    generator, inputs = Generator(llama, drafter=PromptLookup(), budget=5, max_batch=2), prompts(30, 1)
    assert generator.generate(**inputs, max_new_tokens=12).equal(llama.generate(**inputs, max_new_tokens=12))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_text_that_repeats_takes_few_steps(device):
    model, inputs = tiny(dtype=torch.bfloat16, device=device), prompts(9, 4, device=device)
    generator = Generator(model, drafter=PromptLookup(), budget=7, max_batch=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RtkernelsWarning)  # such as that a step can't be captured
        output = generator.generate(**inputs, max_new_tokens=34, suppress_tokens=[*range(5), *range(6, 120)])
    assert (output[:, 9:] == 5).all() and generator.stats.tokens_per_step > 4
