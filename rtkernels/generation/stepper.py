"""Launching a batch's steps: eagerly on the CPU, and on a GPU as CUDA graphs whose tokens are read back later."""

import contextlib
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from rtkernels import RtkernelsWarning
from rtkernels.generation.batch import Batch, Emitted

_MAX_GRAPHS = 64


class Outcome(NamedTuple):
    """A step, on the host."""

    budget: int
    tokens: NDArray[Any]
    """[B, max_depth + 1], padded with -1."""
    log_probs: NDArray[Any] | None
    seconds: float


class Stepper:
    in_flight = 1
    """How many steps to keep launched and unread."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        """All work on the batch belongs inside."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Around a whole generation."""
        yield

    def prepare(self, budgets: Iterable[int]) -> None:
        """Once the batch has started."""

    def launch(self, budget: int) -> Callable[[], Outcome]:
        """Start a step. The result waits for it."""
        began = time.perf_counter()
        outcome = _outcome(budget, self.batch.step(budget), time.perf_counter() - began)
        return lambda: outcome


class GraphStepper(Stepper):
    in_flight = 2

    def __init__(self, batch: Batch, stream: Any) -> None:
        super().__init__(batch)
        self.stream = stream
        self.steps: OrderedDict[object, Callable[[], Emitted]] = OrderedDict()
        self.pool: Any = None
        """Graphs run one at a time, and a step's result is copied out before the next, so all share their memory."""

    def on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Our stream follows the caller's, and theirs ours, as either may write the weights or the drafter's table."""
        callers = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(callers)
        try:
            yield
        finally:
            callers.wait_stream(self.stream)

    def prepare(self, budgets: Iterable[int]) -> None:
        for budget in sorted(budgets, reverse=True):  # the smaller ones fit in the memory of the larger
            if (key := self._key(budget)) not in self.steps:
                self.steps[key] = self._capture(budget)
            self.steps.move_to_end(key)
        while len(self.steps) > _MAX_GRAPHS:
            self.stream.synchronize()
            self.steps.popitem(last=False)

    def launch(self, budget: int) -> Callable[[], Outcome]:
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        with self.on_device():
            began.record()
            emitted = self.steps[self._key(budget)]()
            pinned = Emitted(*(one if one is None else one.to("cpu", non_blocking=True) for one in emitted))
            ended.record()

        def wait() -> Outcome:
            ended.synchronize()
            return _outcome(budget, pinned, began.elapsed_time(ended) / 1e3)

        return wait

    def _key(self, budget: int) -> object:
        return self.batch.size, budget, self.batch.settings.kind

    def _capture(self, budget: int) -> Callable[[], Emitted]:
        """Rehearse the step on padding requests, which change nothing, and capture it unless it waits for the GPU."""
        batch, graph = self.batch, torch.cuda.CUDAGraph()
        lengths, remaining = batch.lengths.clone(), batch.remaining.clone()
        batch.end(slice(None))
        batch.step(budget)  # loads kernels, and whatever else happens once
        if waits := _waits_for_the_gpu(lambda: batch.step(budget)):
            message = f"a step waits for the GPU at {waits}, so it runs with no CUDA graph, and far more slowly"
            warnings.warn(message, RtkernelsWarning, stacklevel=2)
        else:
            emitted = self._record(graph, budget)
            graph.replay()  # the first replay uploads the graph
        batch.lengths.copy_(lengths)
        batch.remaining.copy_(remaining)
        return (lambda: batch.step(budget)) if waits else (lambda: graph.replay() or emitted)

    def _record(self, graph: Any, budget: int) -> Emitted:
        """torch.cuda.graph would also collect garbage and empty the allocator's cache, which takes far longer."""
        try:
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            emitted = self.batch.step(budget)
            graph.capture_end()  # not left to `finally`, which a Ctrl-C can cut short
        finally:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        self.pool = graph.pool()
        return emitted


def _waits_for_the_gpu(work: Callable[[], object]) -> str | None:
    """The first place where it does. torch's switch is for the whole process, so other threads' waits are ignored."""
    earlier, show, thread = torch.cuda.get_sync_debug_mode(), warnings.showwarning, threading.get_ident()
    places = []

    def note(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        if "synchroniz" not in str(message).lower():
            show(message, category, filename, lineno, file, line)
        elif threading.get_ident() == thread and "called a synchronizing" in str(message):
            places.append(f"{filename}:{lineno}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", ".*synchroniz")
        warnings.showwarning = note
        try:
            torch.cuda.set_sync_debug_mode("warn")
            work()
        finally:
            torch.cuda.set_sync_debug_mode(earlier)
    return places[0] if places else None


def _outcome(budget: int, emitted: Emitted, seconds: float) -> Outcome:
    log_probs = None if emitted.log_probs is None else emitted.log_probs.numpy()
    return Outcome(budget, emitted.tokens.numpy(), log_probs, seconds)
