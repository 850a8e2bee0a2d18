"""Where a trained drafter's tree begins, and how a copy from the text joins it."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import pad

import rtkernels.torch as rkt
from rtkernels import Tree
from rtkernels.generation.drafters.protocol import Requests
from rtkernels.ops.results import MAX_DEPTH

_DOUBT = 6
"""With no table to vote against it, a copy's scores are too sure of a short match. They are raised to this power."""


def roots_of(requests: Requests) -> Tensor:
    """[B, 1]."""
    return requests.tokens.gather(1, requests.lengths.clamp(0, requests.tokens.shape[1] - 1).long()[:, None])


def lone_roots(requests: Requests, budget: int) -> Tree:
    tokens = pad(roots_of(requests), (0, budget))
    tree = rkt.tree_from_parents(tokens, torch.full_like(tokens, -1), sizes=1, max_depth=0)
    return dataclasses.replace(tree, scores=pad(tree.scores[:, :1], (0, budget), value=-torch.inf))


def with_a_copy(tree: Tree, requests: Requests, empty_table: Tensor) -> Tree:
    """Offers the chain that would go on repeating the text, from where it leaves the tree."""
    count = tree.tokens.shape[1]
    depth = min(count - 1, MAX_DEPTH)
    chain = rkt.build_tree_from_table(empty_table, requests.tokens, requests.lengths, depth, max_depth=depth)
    following = chain.tokens.gather(1, (tree.depths + 1).clamp(max=depth).long())
    shared = rkt.accept_tree(dataclasses.replace(tree, max_depth=depth), following, max_tokens=chain.sizes).path
    nodes = torch.where(shared >= 0, shared, count + torch.arange(depth + 1, device=shared.device))

    # A node of the chain has its own score in the tree, or its parent's and then the copy's, whichever is better.
    scores, promised = pad(tree.scores, (0, depth + 1), value=-torch.inf), _DOUBT * chain.scores
    leads = (scores.gather(1, nodes) - promised).nan_to_num(-torch.inf).cummax(1).values
    scores = scores.scatter_reduce(1, nodes, (promised + leads).cummin(1).values, "amax")
    return _likeliest(tree, chain.tokens, nodes.roll(1, 1).int(), scores, depth)


def _likeliest(tree: Tree, tokens: Tensor, parents: Tensor, scores: Tensor, max_depth: int) -> Tree:
    """The N likeliest of a tree's nodes and the offered ones, which are numbered from N on. `scores` is for all.

    No node is likelier than its parent or comes before it, so a parent stays if its child does. -inf is no node.
    """
    scores, order = scores.sort(stable=True, dim=1, descending=True)
    scores, kept = scores[:, : (count := tree.tokens.shape[1])].contiguous(), order[:, :count]
    tokens, parents = (torch.cat(pair, 1).gather(1, kept) for pair in ((tree.tokens, tokens), (tree.parents, parents)))
    parents = torch.where(parents < 0, -1, order.argsort().gather(1, parents.clamp(min=0).long()))
    grown = rkt.tree_from_parents(tokens, parents, sizes=(scores > -torch.inf).sum(1), max_depth=max_depth)
    return dataclasses.replace(grown, scores=scores)
