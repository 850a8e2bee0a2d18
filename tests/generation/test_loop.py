"""The loop under strain: bad drafters, interruptions, a growing cache, and the choice of budget."""

import math
import threading

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

import rtkernels.torch as rkt
from rtkernels.generation import Generator
from rtkernels.generation.budgets import AutoBudget
from tests.generation.models import prompts, tiny


class Nonsense:
    """A chain of tokens that no vocabulary has, from the wrong root."""

    max_depth, fails_in, prompt_rows = 3, None, 0

    def read_prompt(self, requests, start, output):
        self.prompt_rows = max(self.prompt_rows, output.logits.shape[:2].numel())

    def draft(self, requests, budget):
        parents = torch.arange(-1, budget, device=requests.tokens.device).expand(len(requests.tokens), -1)
        return rkt.tree_from_parents(parents * 10**6, parents, max_depth=self.max_depth)

    def learn(self, requests, tree, output, accepted):
        if self.fails_in:
            self.fails_in, error = self.fails_in[1:], self.fails_in[0]
            if error:
                raise error


def test_no_drafter_changes_the_output(llama):
    generator = Generator(llama, drafter=Nonsense(), budget=3)
    assert torch.equal(
        generator.generate(**prompts(9), max_new_tokens=12), llama.generate(**prompts(9), max_new_tokens=12)
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_call_that_fails_midway_leaves_it_usable(llama, error):
    generator = Generator(llama, drafter=Nonsense(), budget=3)
    generator.drafter.fails_in = [None, None, error]
    with pytest.raises(error):
        generator.generate(**prompts(20), max_new_tokens=12)
    assert torch.equal(
        generator.generate(**prompts(9), max_new_tokens=12), llama.generate(**prompts(9), max_new_tokens=12)
    )


def test_long_prompts_grow_the_cache_and_never_have_all_their_logits_at_once():
    model = tiny(max_position_embeddings=4096)
    generator = Generator(model, drafter=Nonsense(), budget=3, max_batch=2)
    for inputs in (prompts(5), prompts(1100, 300), prompts(7, 1)):
        assert torch.equal(generator.generate(**inputs, max_new_tokens=4), model.generate(**inputs, max_new_tokens=4))
    assert 0 < generator.drafter.prompt_rows <= 256


@pytest.mark.parametrize("name", ["llama", "olmo2", "deepseek_v3, mla"])
def test_a_drafter_may_ask_for_hidden_states(name):
    class Reader(Nonsense):
        target_layers, seen = (1, 0), []

        def read_prompt(self, requests, start, output):
            self.seen.append(output.hidden_states)

        def learn(self, requests, tree, output, accepted):
            self.seen.append(output.hidden_states[:, accepted.path[0, : accepted.counts[0]]])

    model = tiny(name)
    text = Generator(model, drafter=Reader(), budget=3).generate(**prompts(9), max_new_tokens=6)
    states = model(text[:, :-1], output_hidden_states=True).hidden_states
    torch.testing.assert_close(torch.cat(Reader.seen, 1), torch.cat([states[2], states[1]], -1), atol=2e-4, rtol=0)


def test_inference_mode_may_come_and_go(llama):
    with torch.inference_mode():
        generator = Generator(llama)
        first = generator.generate(**prompts(9), max_new_tokens=5)
    assert torch.equal(generator.generate(**prompts(9), max_new_tokens=5), first)


def test_threads_take_turns(llama):
    generator, got = Generator(llama), {}

    def work(length):
        got[length] = generator.generate(**prompts(length), max_new_tokens=10).tolist()

    threads = [threading.Thread(target=work, args=(length,)) for length in (3, 8, 13)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert got == {length: llama.generate(**prompts(length), max_new_tokens=10).tolist() for length in (3, 8, 13)}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"budget": "big"}, ValueError, "budget is 'big'"),
        ({"budget": 2049}, ValueError, "budget is 2049"),
        ({"budget": 513}, ValueError, "budget is 513; it should be from 0 to 512"),
        ({"drafter": object()}, TypeError, "drafter is a object"),
        ({"max_batch": 0}, ValueError, "max_batch is 0"),
        ({"max_length": 257}, ValueError, "max_length is 257; it should be from 2 to 256"),
        ({"cache_dtype": torch.int8}, ValueError, "cache_dtype is torch.int8"),
    ],
)
def test_wrong_arguments(llama, arguments, error, message):
    with pytest.raises(error, match=message):
        Generator(llama, **arguments)


def simulated_time(budgets, batch, tokens_a_step, cost, new_tokens=100):
    """Of one call, in plain steps. As in the real loop, a step is chosen before the one before it is read."""
    budgets.start(new_tokens)
    launched, time, remaining = [budgets.choose(0)], 0, new_tokens
    while remaining > 0:
        launched.append(budgets.choose(0))
        budget = launched.pop(0)
        tokens, seconds = tokens_a_step(budget + 1), cost(batch * (budget + 1)) / cost(batch)
        budgets.record(budget, 0, seconds, tokens, tokens)
        time, remaining = time + seconds, remaining - tokens
    return time


@pytest.mark.parametrize("batch", [1, 4, 16, 64])
@pytest.mark.parametrize("free_nodes", [32, 128, 400])
def test_auto_loses_little_when_nothing_is_accepted_and_gains_when_much_is(batch, free_nodes):
    def cost(nodes):
        return math.hypot(1, nodes / free_nodes / 2) + 0.02 * (nodes > batch)

    def tokens_a_step(nodes):
        return 1 + 0.3 * math.log2(nodes)

    budgets = AutoBudget(batch)
    assert max(simulated_time(budgets, batch, lambda _: 1, cost) for _ in range(5)) < 105
    best = min(100 * cost(batch * (b + 1)) / cost(batch) / tokens_a_step(b + 1) for b in budgets.budgets)
    assert [simulated_time(budgets, batch, tokens_a_step, cost) for _ in range(2)][-1] < 1.12 * best


@pytest.mark.parametrize("delayed", [{1}, {3}, {3, 4}, set(range(40))])
def test_auto_gets_over_steps_that_were_delayed(delayed):
    budgets, chosen = AutoBudget(1), []
    for step in range(2000):
        if step % 100 == 0:
            budgets.start(100)
        chosen.append(budget := budgets.choose(0))
        tokens = 1 + 0.3 * math.log2(budget + 1)
        budgets.record(
            budget, 0, (1 + budget / 1000) * (50 if step in delayed and (budget or step < 2) else 1), tokens, tokens
        )
    assert chosen[-500:].count(127) > 480
