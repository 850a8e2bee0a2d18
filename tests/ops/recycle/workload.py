"""This family's parts of the sanitizers' workload."""

import numpy as np

import rtkernels as rk
from tests.ops.recycle.cases import random_predictions, taught


def recycling():
    rng = np.random.default_rng(0)
    table, texts = map(rk.to_device, taught(rng, 3, 1101, 11, slots=101))
    lengths = rk.to_device([1100, -1, 2])
    for budget in (9, 400):
        predictions = [rk.to_device(array) for array in random_predictions(rng, (3, budget + 1), 11, 7)]
        tree = rk.build_tree_from_table(table, texts, lengths, budget, max_depth=7)
        rk.update_table_from_tree(table, texts, lengths, tree, *predictions)
        rk.update_table_from_text(table, texts, lengths, *predictions, start=1)
        tree.numpy()
    table.numpy()


PARTS = (recycling,)
