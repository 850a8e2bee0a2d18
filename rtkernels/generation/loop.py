"""The host's side of decoding. It keeps steps launched ahead of the one it reads, so the GPU never waits for it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rtkernels.generation.budgets import FixedBudget
from rtkernels.generation.stepper import Outcome, Stepper

_JUDGED_ON_THE_CPU = (transformers.StopStringCriteria, transformers.MaxTimeCriteria, transformers.EosTokenCriteria)


@dataclass(frozen=True)
class Stats:
    tokens: int = 0
    """The new tokens of all requests."""
    steps: int = 0
    """The steps that they took: one pass over a batch counts once for each request that is still running."""
    passes: int = 0
    """The target's passes, apart from the prefill."""
    seconds_per_pass: float = 0.0
    """The mean wall time from reading one pass's tokens to reading the next's."""

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 0.0


class Transcript:
    """The batch's output so far. Requests advance at their own pace, but streamers and stopping criteria get it as
    `generate` gives it: a column at a time, with padding for the requests that have ended."""

    def __init__(self, input_ids: Tensor, limits: Sequence[int], pad_token: int, settings: Any, streamer: Any) -> None:
        self.device, self.width = input_ids.device, input_ids.shape[1]
        self.limits, self.pad_token, self.streamer = np.array(limits), pad_token, streamer
        self.stop_tokens, self.criteria = settings.stop_tokens, settings.criteria
        self.sequences = np.full((len(limits), self.width + max(limits)), pad_token, np.int64)
        self.sequences[:, : self.width] = input_ids.cpu()
        self.log_probs = np.zeros((len(limits), max(limits) * settings.log_probs), np.float32)
        self.counts, self.running = np.zeros(len(limits), int), np.ones(len(limits), bool)
        self.first_of_step = np.zeros((len(limits), max(limits)), bool)
        self.judged_done, self.columns_shown = np.zeros(len(limits), bool), 0

    @property
    def most_remaining(self) -> int:
        return int((self.limits - self.counts)[self.running].max(initial=0))

    def add(self, outcome: Outcome) -> float:
        """Returns the mean number of tokens that the running requests got."""
        new = (outcome.tokens >= 0) & self.running[:, None]
        (rows, depths), counts = new.nonzero(), new.sum(1)
        columns = self.counts[rows] + depths
        self.sequences[rows, self.width + columns] = outcome.tokens[new]
        self.first_of_step[rows, columns] = depths == 0
        if outcome.log_probs is not None:
            self.log_probs[rows, columns] = outcome.log_probs[new]
        mean = float(counts[self.running].mean())
        self.counts += counts
        self.running &= (self.counts < self.limits) & ~(new & np.isin(outcome.tokens, self.stop_tokens)).any(1)
        return mean

    def show(self) -> list[int]:
        """Stream and judge the columns that are complete. Returns the requests that the criteria ended."""
        ended = []
        while (self.streamer is not None or self.criteria) and self.columns_shown < self.counts[self.running].min(
            initial=self.counts.max()
        ):
            self.columns_shown = shown = self.columns_shown + 1
            so_far = torch.from_numpy(self.sequences[:, : self.width + shown])
            for row in np.flatnonzero(self._judge(so_far) & (self.counts >= shown) & ~self.judged_done):
                ended.append(int(row))
                self.counts[row], self.running[row], self.judged_done[row] = shown, False, True
                self.sequences[row, self.width + shown :], self.first_of_step[row, shown:] = self.pad_token, False
                self.log_probs[row, shown:] = 0
            if self.streamer is not None:
                self.streamer.put(so_far[:, -1].clone())
        return ended

    def _judge(self, so_far: Tensor) -> Any:
        done = torch.zeros(len(so_far), dtype=torch.bool, device="cpu")
        for criterion in self.criteria:
            tokens = so_far if type(criterion) in _JUDGED_ON_THE_CPU else so_far.to(self.device)
            done |= torch.as_tensor(criterion(tokens, None)).cpu()
        return done.numpy()


def decode(stepper: Stepper, budgets: FixedBudget, transcript: Transcript, prompt_tokens: int) -> Stats:
    """Step until every request has ended. The device ends them itself, so a step launched too many does nothing."""
    launched: deque[tuple[Callable[[], Outcome], int]] = deque()
    read_at = []
    budgets.start(transcript.most_remaining)
    while remaining := transcript.most_remaining:
        context = prompt_tokens + int(transcript.counts.sum())
        while len(launched) < min(stepper.in_flight, remaining):
            launched.append((stepper.launch(budgets.choose(context)), context))

        wait, context = launched.popleft()
        outcome = wait()
        read_at.append(time.perf_counter())
        mean_tokens = transcript.add(outcome)
        progress = min(remaining - transcript.most_remaining, int((outcome.tokens >= 0).sum(1).max()))
        budgets.record(outcome.budget, context, outcome.seconds, mean_tokens, progress)
        for row in transcript.show():
            with stepper.on_device():
                stepper.batch.end(row)

    seconds = (read_at[-1] - read_at[0]) / (len(read_at) - 1) if len(read_at) > 1 else outcome.seconds
    return Stats(int(transcript.counts.sum()), int(transcript.first_of_step.sum()), len(read_at), seconds)
