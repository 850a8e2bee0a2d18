import numpy as np
import pytest

import rtkernels as rk
from tests.ops.paged import assert_same_bytes
from tests.ops.recurrent.cases import accepting, assert_near, conv_in_float64, path_to, random_trees

SLOTS = np.array([2, 0, -1])


def problem(dtype, taps, channels=24, nodes=9):
    rng = np.random.default_rng(taps)
    shapes = ((3, nodes, channels), (channels, taps), (channels,), (4, taps - 1, channels))
    return *(rng.standard_normal(shape).astype(dtype) for shape in shapes), random_trees(rng, 3, nodes)


@pytest.mark.parametrize(
    ("dtype", "taps", "channels", "activation"),
    [("bfloat16", 4, 1032, "silu"), ("float16", 3, 8, None), ("float16", 2, 24, None), ("bfloat16", 7, 16, None)],
)
def test_a_tree_against_float64(device, dtype, taps, channels, activation):
    x, weight, bias, tail, tree = problem(dtype, taps, channels)
    bias, before = bias if activation else None, tail.copy()
    mixed = np.asarray(rk.tree_conv(x, weight, bias, tail, SLOTS, tree, activation=activation, device=device))
    assert_same_bytes(tail, before)
    assert not mixed[2].any() and not mixed[1, tree.sizes[1] :].any()
    for request, slot in enumerate(SLOTS[:2]):
        for node in range(tree.sizes[request]):
            sums = conv_in_float64(x[request, path_to(tree, request, node)], weight, bias, tail[slot])
            wanted = sums / (1 + np.exp(-sums)) if activation else sums
            assert_near(mixed[request, node], wanted, 2**-7 if dtype == "bfloat16" else 2**-10)


@pytest.mark.parametrize(
    ("dtype", "taps", "node"), [("bfloat16", 4, 8), ("float16", 4, 1), ("float16", 4, 0), ("bfloat16", 8, 8)]
)
def test_a_path_is_a_text(device, dtype, taps, node):
    x, weight, bias, tail, tree = problem(dtype, taps)
    paths, options = [path_to(tree, 0, node), [], [0]], {"activation": "silu", "device": device}
    mixed = np.asarray(rk.tree_conv(x, weight, bias, tail, SLOTS, tree, **options))
    wanted, committed = tail.copy(), tail.copy()
    wanted[2] = np.concatenate([tail[2], x[0, paths[0]]])[1 - taps :]
    rk.commit_conv(x, committed, SLOTS, accepting(paths), device=device)
    text = np.asarray(rk.extend_conv(x[0, [*paths[0], 0]], weight, bias, tail, 2, len(paths[0]), **options))
    assert_same_bytes(text[:-1], mixed[0, paths[0]])
    assert_same_bytes(committed, wanted)
    assert_same_bytes(tail, wanted)


def test_wrong_arguments_are_named(device):
    x, weight, bias, tail, tree = problem("float16", 4)
    with pytest.raises(ValueError, match=r"weight has shape \[24, 4\]; it should be \[24, 3\]"):
        rk.tree_conv(x, weight, bias, tail[:, 1:], SLOTS, tree, device=device)
    with pytest.raises(ValueError, match="counts is 10; it should be from 0 to 9"):
        rk.extend_conv(x, weight, bias, tail, SLOTS, 10, device=device)
    with pytest.raises(ValueError, match="activation is 'relu'"):
        rk.extend_conv(x, weight, bias, tail, SLOTS, 1, activation="relu", device=device)
