"""build_tree and accept_tree, on the sixteen real drafts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import rtkernels as rk
from tools.benchmark import tree_peers
from tools.benchmark.measure import ROOT, Peers, Row, check, device_us, host_us, launch_floor_us, torch_us

DRAFTS = dict(np.load(ROOT / "examples" / "drafts.npz"))
TARGETS = {16: (4, 30), 64: (6, 40), 256: (18, 60), 1024: (45, 150)}  # on the device, NumPy to NumPy
PEER_ROW = 8


def rows(peers: Peers) -> Iterator[Row]:
    floor = launch_floor_us()
    for budget, (device_target, numpy_target) in TARGETS.items():
        drafts = [draft(row, budget) for row in range(16)]
        times = [_build_us(row, budget) for row in range(16)]
        note = f"slowest of 16 drafts; fastest {min(times):.1f}, draft {PEER_ROW} {times[PEER_ROW]:.1f}"
        others = _peer_builds(peers, budget) if peers.wanted else {}
        yield Row("build_tree, device", f"budget {budget}", max(times), "us", device_target, floor, others, note)
        batch = _build_us(np.arange(32) % 16, budget)
        yield Row("build_tree, batch 32", f"budget {budget}", batch, "us", 1.25 * max(times), floor)

        for row, inputs in enumerate(drafts):
            _check_tree(rk.build_tree(*inputs, budget, device="cuda"), row, budget)
        ours = max(host_us(partial(rk.build_tree, *inputs, budget), 20, 7) for inputs in drafts)
        _check_scores(tree_peers.heap_tree(*drafts[PEER_ROW], budget)[0][1:], budget, "heapq")
        heap = host_us(partial(tree_peers.heap_tree, *drafts[PEER_ROW], budget), 5, 7)
        yield Row("build_tree, NumPy to NumPy", f"budget {budget}", ours, "us", numpy_target, None, {"heapq": heap})
    for budget, target in {64: None, 256: 24, 1024: 56}.items():
        yield from _unusual(budget, target)
    for budget in (64, 256):
        yield _accept(peers, budget, floor)


def draft(row: Any, budget: int) -> tuple[Any, Any]:
    return DRAFTS["log_probs"][row, :, :budget].copy(), DRAFTS["token_ids"][row, :, :budget].copy()


def _unusual(budget: int, target: float | None) -> Iterator[Row]:
    """Drafts full of ties. Each row is the slowest of its kind."""
    real, token_ids = draft(PEER_ROW, budget)
    ranks, levels = np.arange(budget), np.arange(len(real))[:, None]
    allowed = [1, 2, 3, 8, 1 + (levels % 2), 1 + (levels < 5), 1 + 2 * (levels > 10)]  # candidates at each position

    def masked(count: Any, mask: float) -> Any:
        logits = np.where(ranks < count, real, mask).astype(np.float64)
        return logits - np.logaddexp.reduce(logits, -1, keepdims=True)

    kinds = {
        "masked by -1e9": [masked(count, -1e9) for count in allowed],
        "masked by float32's minimum": [masked(count, float(np.finfo(np.float32).min)) for count in allowed],
        "masked by -inf": [masked(count, -np.inf) for count in allowed],
        "all-zero logits": [np.full_like(real, -np.log(163840))],
        "all-zero log-probs": [np.zeros_like(real)],
    }
    for kind, drafts in kinds.items():
        times = []
        for log_probs in drafts:
            on_host = log_probs.astype(np.float32), token_ids
            there = rk.to_device(on_host[0]), rk.to_device(token_ids)
            tree, expected = rk.build_tree(*there, budget), rk.build_tree(*on_host, budget, device="cpu")
            check(np.array_equal(tree.tokens.numpy(), expected.tokens), f"the tree of a draft that is {kind}")
            times.append(device_us(partial(rk.build_tree, *there, budget, out=tree), 10, 5))
        note = " ".join(f"{time:.1f}" for time in times) * (len(times) > 1)
        yield Row("build_tree, drafts full of ties", f"{kind}, budget {budget}", max(times), "us", target, note=note)


def _check_tree(tree: rk.Tree, row: Any, budget: int) -> None:
    for name in ("tokens", "parents", "depths"):
        check(
            np.array_equal(getattr(tree, name)[..., 1:], DRAFTS[name][row, 1 : budget + 1]), f"the tree of draft {row}"
        )


def _check_scores(scores: Any, budget: int, peer: str) -> None:
    expected = rk.build_tree(*draft(PEER_ROW, budget), budget, device="cpu").scores[1:]
    check(np.array_equal(np.asarray(scores, np.float32), expected), f"{peer}'s tree")


def _build_us(row: Any, budget: int) -> float:
    log_probs, token_ids = map(rk.to_device, draft(row, budget))
    tree = rk.build_tree(log_probs, token_ids, budget)
    _check_tree(tree.numpy(), row, budget)
    return device_us(lambda: rk.build_tree(log_probs, token_ids, budget, out=tree))


def _peer_builds(peers: Peers, budget: int) -> dict[str, float]:
    log_probs, token_ids = draft(PEER_ROW, budget)
    arrays = [log_probs.astype(np.float64), *map(np.array, tree_peers.useful_pairs(budget))]
    times = {}
    if torch := peers.torch:
        tensors = [torch.from_numpy(array).cuda() for array in arrays]
        beam = partial(tree_peers.beam_scores, torch, lambda x, k: x.topk(k).values, tensors, budget)
        _check_scores(beam().cpu(), budget, "torch")
        times["torch"] = torch_us(torch, beam)
    if cupy := peers.cupy:
        beam = partial(
            tree_peers.beam_scores,
            cupy,
            lambda x, k: cupy.sort(x)[: -k - 1 : -1],
            list(map(cupy.asarray, arrays)),
            budget,
        )
        _check_scores(beam().get(), budget, "CuPy")
        times["CuPy"] = host_us(lambda: beam().get(), 2, 5)  # its sort waits for the host, so it can't be captured
    if torch and peers.triton:
        from tools.benchmark.triton_peers import best_first

        scores = torch.zeros(budget + 1, dtype=torch.float64, device="cuda")
        tokens, parents = torch.zeros(2, budget + 1, dtype=torch.int32, device="cuda")
        inputs = [torch.from_numpy(array).cuda() for array in (log_probs, token_ids)]
        search = partial(
            best_first[(1,)],
            *inputs,
            scores,
            tokens,
            parents,
            *log_probs.shape,
            budget,
            budget,
            num_warps=max(1, budget // 256),
        )
        search()
        _check_scores(scores[1:].cpu(), budget, "Triton")
        times["Triton"] = torch_us(torch, search)
    return times


def _accept(peers: Peers, budget: int, floor: float) -> Row:
    """The target agrees with the greedy path all the way, on the first real draft whose tree holds that path."""
    row = next(row for row in range(16) if DRAFTS["depths"][row, : budget + 1].max() == 15)
    log_probs, token_ids = draft(row, budget)
    tree = rk.build_tree(rk.to_device(log_probs), rk.to_device(token_ids), budget)
    host = tree.numpy()
    greedy = np.append(token_ids[:, 0], np.int32(0))
    targets = rk.to_device(greedy[host.depths])
    accepted = rk.accept_tree(tree, targets)
    check(np.array_equal(accepted.tokens.numpy(), greedy), "the accepted path")
    ours = device_us(lambda: rk.accept_tree(tree, targets, out=accepted))

    times = {}
    arrays = [host.tokens, np.maximum(host.parents, 0).astype(np.int64), targets.numpy()]
    if torch := peers.torch:
        walk = partial(tree_peers.walk, torch, [torch.from_numpy(array).cuda() for array in arrays], 16)
        check(walk() == 16, "torch's walk")
        times["torch"] = torch_us(torch, walk)
    if torch and peers.triton:
        from tools.benchmark import triton_peers

        count = torch.zeros(1, dtype=torch.int32, device="cuda")
        tensors = map(torch.from_dlpack, (tree.tokens, tree.parents, targets))
        walk = partial(triton_peers.walk[(1,)], *tensors, count, budget + 1, 2 * budget, num_warps=1)
        walk()
        check(count == 16, "Triton's walk")
        times["Triton"] = torch_us(torch, walk)
    return Row("accept_tree", f"{budget + 1} nodes, 15 accepted", ours, "us", 3, floor, times)
