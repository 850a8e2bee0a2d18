"""Sparse attention: DeepSeek-V3.2's with one rank's 16 heads, beside dense MLA over the same tokens, and V4's."""

from collections.abc import Iterator
from typing import Any

import torch

import rtkernels.torch as rkt
from examples.sparse_layer import KEY, RATE, WIDTH, WINDOW, Layer
from tools.benchmark.attention import PEAK_FLOPS_PER_US
from tools.benchmark.measure import Peers, Row, check, device_us, timing_stream, torch_us
from tools.benchmark.trees import DRAFTS

NODES, HEADS, INDEX_HEADS, TOP_K, PAGE_SIZE, LAYERS = 64, 16, 64, 2048, 64, 4
SHARES = {32768: 1, 131072: 0.5}
"""By prefix: the target, as a share of dense attention's time."""


def rows(peers: Peers) -> Iterator[Row]:
    yield from (_row(prefix, fp8) for fp8 in (True, False) for prefix in SHARES)
    yield _compressed(32768)


def _compressed(prefix: int, heads: int = 64, top_k: int = 512) -> Row:
    """The example's layer. Its floor is for its products, and its caches stay in L2."""
    with timing_stream() as stream:
        layer = Layer(stream, DRAFTS["parents"][8, :NODES], prefix, heads, INDEX_HEADS, top_k)
    products = NODES * (INDEX_HEADS * KEY * prefix // RATE + 2 * heads * WIDTH * (WINDOW + top_k))
    case, floor = f"{NODES} nodes, {prefix // 1024}k", 2 * products / PEAK_FLOPS_PER_US
    return Row("DeepSeek-V4: pool, index, select and attend", case, device_us(layer.verify, 5), floor=floor)


def _row(prefix: int, fp8: bool) -> Row:
    """Several layers' caches take turns, so that none stays in L2."""
    pages, lengths = (prefix + NODES) // PAGE_SIZE + 1, torch.tensor([prefix]).cuda()
    table = torch.randperm(pages)[None].cuda()
    tree = rkt.tree_from_parents(*(torch.tensor(DRAFTS[name][8:9, :NODES]).cuda() for name in ("tokens", "parents")))
    roots = rkt.tree_from_parents(*[torch.full((NODES, 1), -1).cuda()] * 2)
    latents, keys = (torch.randn(LAYERS, pages, PAGE_SIZE, width, device="cuda").bfloat16() for width in (576, 128))
    q, index_q = (torch.randn(1, NODES, *shape).bfloat16().cuda() for shape in ((HEADS, 576), (INDEX_HEADS, 128)))
    weights, cache = torch.randn(1, NODES, INDEX_HEADS).cuda(), keys
    if fp8:  # the check below then has the values that are multiplied
        keys, index_q = keys.to(torch.float8_e4m3fn), (64 * index_q).to(torch.float8_e4m3fn).bfloat16()
        scales = torch.ones(LAYERS, pages, PAGE_SIZE, device="cuda")
        cache = torch.cat([keys.flatten(2).view(torch.uint8), scales.view(torch.uint8)], -1)

    def select(layer: int) -> Any:
        return rkt.select_tokens(index_q, weights, cache[layer], table, lengths, tree, TOP_K)

    def sparse(layer: int, exact: bool = False) -> Any:
        (slots,), (lasts,) = select(layer)
        paged = (latents[layer].view(-1, 1, 576), slots, lasts, roots)
        return rkt.tree_mla_attention(q[0, :, None], *paged, scale=0.07, exact=exact)

    def dense(layer: int, exact: bool = False) -> Any:
        return rkt.tree_mla_attention(q, latents[layer], table, lengths, tree, scale=0.07, exact=exact)

    text = keys[0].float()[table[0]].flatten(0, 1)[: prefix + 1]
    scores, got = (text @ index_q[0, 0].float().T).relu() @ weights[0, 0], select(0)[0][0, 0].long()
    taken = scores[table[0].argsort()[got // PAGE_SIZE] * PAGE_SIZE + got % PAGE_SIZE].sort(descending=True).values
    chosen = latents[0].flatten(0, 1)[got].float()
    attended = (0.07 * q[0, 0].float() @ chosen.T).softmax(-1) @ chosen[:, :512]
    check(torch.allclose(taken, scores.topk(TOP_K).values, 2**-9), "select_tokens")  # but for near ties
    for exact in (False, True):
        check(torch.allclose(sparse(0, exact)[0, 0].float(), attended, 2**-6, 2**-7), "sparse attention")

    def time(work: Any, *exact: bool) -> float:
        return torch_us(torch, lambda: [work(layer, *exact) for layer in range(LAYERS)], 2) / LAYERS

    peers = {"dense": time(dense), "select_tokens alone": time(select)}
    peers |= {"exact": time(sparse, True), "dense, exact": time(dense, True)}
    target = SHARES[prefix] * peers["dense"]
    case = f"{NODES} nodes, {prefix // 1024}k, {'fp8' if fp8 else 'bf16'} keys"
    return Row("index, select and attend", case, time(sparse), target=target, peers=peers)
