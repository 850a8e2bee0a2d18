"""Inputs and checks that the recycling tests share."""

import numpy as np

import rtkernels as rk


def empty_table(slots=1024):
    return np.zeros((8, slots, 8), np.int32)


def random_predictions(rng, shape, vocab, k=8):
    """Descending log-probs and distinct tokens, [*shape, k]. Low tokens are the likelier."""
    logits = 2 * rng.standard_normal((*shape, vocab), np.float32) - np.log1p(np.arange(vocab, dtype=np.float32)) * 2
    return list(rk.topk_log_probs(logits, k, device="cpu"))


def random_tree(rng, batch, nodes, vocab):
    parents = np.maximum(np.arange(nodes) - rng.integers(1, 9, (batch, nodes)), 0)
    parents[:, 0] = -1
    fields = (rng.integers(0, vocab, (batch, nodes)), parents, rng.integers(nodes // 2 + 1, nodes + 1, batch))
    return bare_tree(*(field.astype(np.int32) for field in fields))


def bare_tree(tokens, parents, sizes):
    """A Tree with only the fields that an update reads."""
    return rk.Tree(tokens, parents, *[None] * 5, sizes, None)


def taught(rng, batch, length, vocab, slots=1024):
    """Random texts, and a table that has read others of their kind."""
    table, texts = empty_table(slots), rng.integers(0, vocab, (2 + batch, max(length, 200)), np.int32)
    for text in texts[:2]:
        predictions = random_predictions(rng, (199,), vocab)
        rk.update_table_from_text(table, text, 199, *predictions, temperature=1.0, device="cpu")
    tree = random_tree(rng, 2, 200, vocab)
    rk.update_table_from_tree(table, texts[:2], 50, tree, *random_predictions(rng, (2, 200), vocab), device="cpu")
    return table, texts[2:, :length].copy()


def assert_same_tree(actual, expected):
    """Bit for bit, but for the scores' logarithm."""
    actual = actual.numpy()
    for name in ("tokens", "parents", "depths", "first_child", "next_sibling", "sizes", "status", "max_depth"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
    np.testing.assert_array_equal(actual.mask.view(np.uint32), expected.mask.view(np.uint32))
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-6, atol=1e-7)


def paths(tree):
    """Each node's tokens after the root, for a tree with no batch axis."""
    found = [()]
    for token, parent in zip(tree.tokens[1 : tree.sizes].tolist(), tree.parents[1:], strict=False):
        found.append((*found[parent], token))
    return found
