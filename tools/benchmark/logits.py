"""The operations on logits. Logits under 50 MB stay in the L2 cache, for torch too.

The floor is a kernel that only reads the logits.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rtkernels as rk
from tools.benchmark.measure import Peers, Row, check, device_us, torch_us
from tools.benchmark.trees import DRAFTS, PEER_ROW

VOCAB = 163840
DISTINCT_ROWS = 65
"""Larger batches repeat these rows, each in memory of its own."""
FILTERS = {
    "top-p 0.95": {"top_p": 0.95},
    "top-k 20, top-p 0.95": {"top_k": 20, "top_p": 0.95},
    "min-p 0.05": {"min_p": 0.05},
}
READ_ONCE = rk.Kernel(Path(__file__).with_name("logits.cuh"), "read_once")


class Logits:
    def __init__(self, distinct: Any, rows: int, dtype: str = "bfloat16") -> None:
        self.distinct, self.rows = distinct[:rows].astype(dtype), rows
        self.there = rk.empty((rows, distinct.shape[1]), dtype)
        source = rk.to_device(self.distinct)
        for first in range(0, rows, len(source)):
            self.there[first : first + len(source)].copy_from(source[: rows - first])
        self.calls = 50 if rows <= DISTINCT_ROWS else 10

    def repeat(self, expected: Any) -> Any:
        return expected[np.arange(self.rows) % len(expected)]

    def row(self, group: str, case: str, work: Callable[[], object], target: float | None, torch: float | None) -> Row:
        vectors = self.there.nbytes // 16
        read = READ_ONCE.prepare(-(-vectors // 1024), 256, self.there, vectors, rk.empty(1, np.uint32))
        peers = {} if torch is None else {"torch": torch}
        ours, floor = device_us(work, self.calls), device_us(read, self.calls)
        return Row(group, case, ours, "us", target, floor, peers)


def rows(peers: Peers) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    normal = 3 * rng.standard_normal((DISTINCT_ROWS, VOCAB), np.float32)
    draft = Logits(normal, 15)
    for k, target in {8: 12, 64: 15, 1024: 30, 2048: None}.items():
        yield _top_k(peers, "topk_log_probs", f"15 rows, k = {k}", draft, k, target)
    yield _top_k(peers, "topk_log_probs", "480 rows, k = 64", Logits(normal, 480), 64, 100)
    others = {
        "a real draft's top 1,024": Logits(_real_draft(normal[:15]), 15),
        "all equal": Logits(np.ones((15, VOCAB)), 15),
        "ascending": Logits(np.sort(normal[:15]), 15),
        "descending": Logits(-np.sort(normal[:15]), 15),
        "99.99% -inf": Logits(np.where(rng.random((15, VOCAB)) < 1e-4, normal[:15], -np.inf), 15),
        "vocabulary 50,257": Logits(normal[:, :50257], 15),
        "float16": Logits(normal, 15, "float16"),
        "float32": Logits(normal, 15, "float32"),
    }
    for k in (64, 1024):
        for name, logits in others.items():
            yield _top_k(peers, "topk_log_probs, other inputs of 15 rows", f"{name}, k = {k}", logits, k, None)
    yield _tree(draft, 64)
    yield from _sampling(peers, normal)


def _sampling(peers: Peers, normal: Any) -> Iterator[Row]:
    for count, target in {1: None, 65: 5, 2080: 235}.items():
        logits = Logits(normal, count)
        yield _argmax(peers, logits, target)
        yield _sample(peers, logits, 12 if count == 65 else None)
    one, tree, many = (Logits(normal, count) for count in (1, 65, 2080))
    for name, target in {"top-p 0.95": 60, "top-k 20, top-p 0.95": 26, "min-p 0.05": None}.items():
        group = f"sample_tokens, {name}"
        yield _filtered(group, _count(one), one, FILTERS[name])
        yield _filtered(group, _count(tree), tree, FILTERS[name], target, peers.torch)
        yield _filtered(group, _count(many), many, FILTERS[name])
    others = {
        "a real draft's top 1,024": Logits(_real_draft(normal[:15]), 65),
        "nearly flat": Logits(normal / 6, 65),
        "all equal": Logits(np.ones((1, VOCAB)), 65),
        "float32": Logits(normal, 65, "float32"),
    }
    for name in ("top-p 0.95", "top-k 20, top-p 0.95"):
        for kind, logits in others.items():
            yield _filtered("sample_tokens, other inputs of 65 rows", f"{kind}, {name}", logits, FILTERS[name])
    yield _token_log_probs(tree)
    for prefix in (1024, 32768):
        yield _penalties(tree, prefix)


def _real_draft(noise: Any) -> Any:
    """A real model's best tokens crowd into the low ids, and so into few groups. The rest is noise below them."""
    log_probs, token_ids = DRAFTS["log_probs"][PEER_ROW], DRAFTS["token_ids"][PEER_ROW]
    logits = log_probs[:, -1:] - np.abs(noise)
    np.put_along_axis(logits, token_ids, log_probs, -1)
    return logits


def _top_k(peers: Peers, group: str, case: str, logits: Logits, k: int, target: float | None) -> Row:
    workspace = rk.Workspace()
    out = rk.topk_log_probs(logits.there, k, workspace=workspace)
    log_probs, token_ids = map(logits.repeat, rk.topk_log_probs(logits.distinct, k, device="cpu"))
    check(np.array_equal(out[1].numpy(), token_ids) and np.allclose(out[0].numpy(), log_probs, atol=1e-5), case)
    peer = None
    if torch := peers.torch:
        tensor = torch.from_dlpack(logits.there)

        def work() -> Any:
            return tensor.topk(k).values - tensor.float().logsumexp(-1, keepdim=True)

        check(np.allclose(work().cpu(), log_probs, atol=1e-4), f"torch's {case}")
        peer = torch_us(torch, work)
    return logits.row(
        group, case, lambda: rk.topk_log_probs(logits.there, k, out=out, workspace=workspace), target, peer
    )


def _tree(logits: Logits, budget: int) -> Row:
    workspace = rk.Workspace()
    tree = rk.build_tree_from_logits(logits.there, budget, workspace=workspace)
    expected = rk.build_tree_from_logits(logits.distinct, budget, device="cpu")
    check(np.allclose(tree.scores.numpy(), expected.scores, atol=1e-4), "the tree from logits")

    def work() -> object:
        return rk.build_tree_from_logits(logits.there, budget, out=tree, workspace=workspace)

    return logits.row("build_tree_from_logits", f"{logits.rows} rows, budget {budget}", work, None, None)


def _argmax(peers: Peers, logits: Logits, target: float | None) -> Row:
    workspace, expected = rk.Workspace(), logits.repeat(logits.distinct.argmax(-1))
    out = rk.sample_tokens(logits.there, workspace=workspace)
    check(np.array_equal(out.numpy(), expected), "argmax")
    peer = None
    if torch := peers.torch:
        tensor = torch.from_dlpack(logits.there)
        check(np.array_equal(tensor.argmax(-1).cpu(), expected), "torch's argmax")
        peer = torch_us(torch, lambda: tensor.argmax(-1))

    def work() -> object:
        return rk.sample_tokens(logits.there, out=out, workspace=workspace)

    return logits.row("sample_tokens, argmax", _count(logits), work, target, peer)


def _sample(peers: Peers, logits: Logits, target: float | None) -> Row:
    workspace, seeds, out = rk.Workspace(), np.arange(logits.rows), rk.empty(logits.rows, np.int32)
    seeds_there, checked = rk.to_device(seeds), len(logits.distinct)

    def work() -> Any:
        return rk.sample_tokens(logits.there, temperature=0.8, seeds=seeds_there, out=out, workspace=workspace)

    expected = rk.sample_tokens(logits.distinct, temperature=0.8, seeds=seeds[:checked], device="cpu")
    check(np.array_equal(work().numpy()[:checked], expected), "sampling")
    peer = None
    if torch := peers.torch:
        tensor = torch.from_dlpack(logits.there)

        def race() -> Any:
            probabilities = (tensor / 0.8).softmax(-1, dtype=torch.float32)
            return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)

        peer = torch_us(torch, race, replays=3)
    return logits.row("sample_tokens, temperature 0.8", _count(logits), work, target, peer)


def _filtered(
    group: str, case: str, logits: Logits, filters: dict[str, Any], target: float | None = None, torch: Any = None
) -> Row:
    workspace, seeds, out = rk.Workspace(), np.arange(logits.rows), rk.empty(logits.rows, np.int32)
    seeds_there, checked = rk.to_device(seeds), min(len(logits.distinct), 8)

    def work() -> Any:
        return rk.sample_tokens(
            logits.there, temperature=0.8, seeds=seeds_there, **filters, out=out, workspace=workspace
        )

    expected = rk.sample_tokens(
        logits.distinct[:checked], temperature=0.8, seeds=seeds[:checked], **filters, device="cpu"
    )
    check(np.array_equal(work().numpy()[:checked], expected), f"{group}, {case}")
    peer = None
    if torch and "top_p" in filters:
        tensor = torch.from_dlpack(logits.there)

        def nucleus() -> Any:
            best, ids = tensor.topk(filters["top_k"]) if "top_k" in filters else tensor.sort(descending=True)
            probabilities = (best / 0.8).softmax(-1, dtype=torch.float32)
            probabilities.masked_fill_(probabilities.cumsum(-1) - probabilities >= filters["top_p"], 0)
            race = probabilities.div_(torch.empty_like(probabilities).exponential_())
            return ids.gather(-1, race.argmax(-1, keepdim=True))

        peer = torch_us(torch, nucleus, replays=3)
    return logits.row(group, case, work, target, peer)


def _token_log_probs(logits: Logits) -> Row:
    workspace, tokens = rk.Workspace(), np.arange(logits.rows)
    there = rk.to_device(tokens)
    out = rk.token_log_probs(logits.there, there, workspace=workspace)
    expected = rk.token_log_probs(logits.distinct[:8], tokens[:8], device="cpu")
    check(np.allclose(out.numpy()[:8], expected, atol=1e-5), "token_log_probs")

    def work() -> object:
        return rk.token_log_probs(logits.there, there, out=out, workspace=workspace)

    return logits.row("token_log_probs", _count(logits), work, None, None)


def _penalties(logits: Logits, prefix: int) -> Row:
    """One request, whose text has each id about as often as 1 / id."""
    log_probs, token_ids = (rk.to_device(DRAFTS[name][PEER_ROW]) for name in ("log_probs", "token_ids"))
    text = (VOCAB ** np.random.default_rng(0).random(prefix)).astype(np.int32)
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    expected, there, text_there = logits.distinct.copy(), rk.to_device(logits.distinct), rk.to_device(text)
    tree = rk.build_tree(log_probs, token_ids, logits.rows - 1)

    def work() -> None:
        rk.penalize_logits(there, tree, text_there, prefix, **penalties)

    work()
    rk.penalize_logits(expected, tree.numpy(), text, prefix, **penalties, device="cpu")
    check(there.numpy().tobytes() == expected.tobytes(), "penalize_logits")
    return Row("penalize_logits", f"{logits.rows} nodes, prefix {prefix:,}", device_us(work))


def _count(logits: Logits) -> str:
    return f"{logits.rows:,} row{'s' * (logits.rows > 1)}"
