"""Choosing each step's budget."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

CPU_BUDGET = 7

_MOST_NODES, _MOST_NODES_IN_ALL = 128, 512
_STAKE = 0.02
"""The share of plain decoding's time that may be lost on trees that don't pay."""
_ADVANCE = 32
"""The tokens whose stake is there from the start."""
_FIRST_SAMPLES, _STEPS_BETWEEN_SAMPLES = 2, 128
_LEAST_YIELD, _FIRST_YIELD = 0.03, 0.25


class FixedBudget:
    def __init__(self, budget: int) -> None:
        self.budgets = [budget]

    def start(self, max_new_tokens: int) -> None:
        """A call begins."""

    def prompt_tokens(self, max_new_tokens: int, batch: int) -> int:
        """How much of the end of each prompt the drafter should see."""
        return 2**31 if self.budgets[0] else 0

    def choose(self, context: int) -> int:
        """`context` is the number of cached tokens in the whole batch."""
        return self.budgets[0]

    def record(self, budget: int, context: int, seconds: float, mean_tokens: float, progress: int) -> None:
        """A step gave each running request `mean_tokens`, and brought the slowest `progress` tokens nearer its end."""


class AutoBudget(FixedBudget):
    """The tree that promises the most tokens a second, of those that the call can afford to try.

    Step times are measured on the real steps, for each size of tree and each doubling of the context. A tree of n nodes
    is taken to give 1 + yield * log2(n) tokens, where the yield is a running mean of what trees have given.

    The call keeps a balance, in plain steps: what plain decoding would have taken to come this far, plus the stake,
    less what it has taken. A tree is tried only if the balance covers its extra time. So when nothing is accepted, the
    call is slower than plain decoding by about the stake.
    """

    def __init__(self, batch: int) -> None:
        sizes = [1 << bits for bits in range(1, _MOST_NODES.bit_length()) if batch << bits <= _MOST_NODES_IN_ALL]
        self.budgets = [0, *(nodes - 1 for nodes in sizes[-5:])]
        self.seconds: dict[int, dict[int, float]] = defaultdict(dict)
        """By the context's class, and by budget."""
        self.due: dict[int, dict[int, int]] = defaultdict(lambda: dict.fromkeys(self.budgets, _FIRST_SAMPLES))
        """Likewise, how many steps should be run just to time them. One delay mustn't rule a size out for good."""
        self.steps = 0
        self.yield_ = _FIRST_YIELD
        self.balance = 0.0

    def start(self, max_new_tokens: int) -> None:
        self.balance = _STAKE * min(max_new_tokens, _ADVANCE)
        self.yield_ = max(self.yield_, _FIRST_YIELD / 2)

    def prompt_tokens(self, max_new_tokens: int, batch: int) -> int:
        """A row of a prompt's logits costs up to a thousandth of a step, so this stays within 1% of the call."""
        rows = 10 * max_new_tokens // batch
        return rows if rows >= 64 else 0  # fewer aren't worth their launches

    def choose(self, context: int) -> int:
        seconds, due = self.seconds[_class_of(context)], self.due[_class_of(context)]
        self.steps += 1
        turn, wait = divmod(self.steps, _STEPS_BETWEEN_SAMPLES)
        if not wait:
            due[self.budgets[turn % len(self.budgets)]] = 1

        best, best_speed = 0, 1.0
        for budget, cost in self._costs(seconds) if 0 in seconds and not due[0] else ():
            if 2 * (cost - 1) > self.balance:  # two steps are under way before the first is read
                continue
            speed = (1 + max(self.yield_, _LEAST_YIELD) * math.log2(budget + 1)) / cost
            if due[budget] and (budget in seconds or speed > best_speed):
                best = budget
                break
            if budget in seconds and speed > best_speed:
                best, best_speed = budget, speed
        due[best] = max(due[best] - 1, 0)
        return best

    def _costs(self, seconds: Mapping[int, float]) -> Iterator[tuple[int, float]]:
        """Each tree's time in plain steps, up to the first that hasn't run, which is guessed from those before it."""
        cost, rise = 1.0, 0.02
        for budget in self.budgets[1:]:
            if budget not in seconds:
                yield budget, cost + 2 * rise
                return
            measured = min(seconds[budget] / seconds[0], 2 * cost)  # anything more was a delay
            cost, rise = measured, max(measured - cost, 0) if budget > self.budgets[1] else rise
            yield budget, cost

    def record(self, budget: int, context: int, seconds: float, mean_tokens: float, progress: int) -> None:
        times = self.seconds[_class_of(context)]
        times[budget] = min(seconds, 0.9 * times.get(budget, seconds) + 0.1 * seconds)  # noise only ever adds
        self.balance += (1 + _STAKE) * progress - times[budget] / times.get(0, times[budget])
        if budget:
            self.yield_ += 0.05 * ((mean_tokens - 1) / math.log2(budget + 1) - self.yield_)
        else:  # the text may have become easier
            self.yield_ += 0.02 * max(_FIRST_YIELD - self.yield_, 0)


def _class_of(context: int) -> int:
    return (context // 2048).bit_length()
