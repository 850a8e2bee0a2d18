"""This family's part of the sanitizers' workload."""

import itertools

import numpy as np

import rtkernels as rk
from rtkernels.ops.recurrent.conv import MAX_TAPS
from tests.ops.layers.cases import HALVES, normal
from tests.ops.recurrent.cases import random_trees, tokens


def recurrent():
    _every_route([1, 0, -1], 35)
    _every_route([1], 11)


def _every_route(slots, nodes):
    rng, shape, slots = np.random.default_rng(0), (len(slots), nodes), rk.to_device(slots)
    tree = rk.Tree(*map(rk.to_device, random_trees(rng, *shape, 9)._arrays()))
    accepted = rk.accept_tree(tree, tree.tokens)
    for dtype, (key_size, decays) in itertools.product(HALVES, ((72, 1), (136, 136))):
        inputs = [rk.to_device(one) for one in tokens(rng, shape, dtype, key_size=key_size, decays=decays)]
        state = rk.empty((2, 2, 8, key_size)).fill(0)
        rk.tree_recurrence(*inputs, state, slots, tree).numpy()
        rk.commit_recurrence(*inputs[1:], state, slots, accepted)
        rk.extend_recurrence(*inputs, state, slots, 5).numpy()
    for dtype, taps in itertools.product(HALVES, range(2, MAX_TAPS + 1)):
        x, weight, bias, tail = (
            rk.to_device(normal(rng, one, dtype)) for one in ((*shape, 24), (24, taps), (24,), (2, taps - 1, 24))
        )
        rk.tree_conv(x, weight, bias, tail, slots, tree).numpy()
        rk.commit_conv(x, tail, slots, accepted)
        rk.extend_conv(x, weight, None, tail, slots, 5).numpy()


PARTS = (recurrent,)
