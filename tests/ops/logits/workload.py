"""This family's parts of the sanitizers' workload."""

import numpy as np

import rtkernels as rk
from tests.ops.logits_cases import DTYPES, normal


def sampling():
    rng = np.random.default_rng(0)
    tree = rk.tree_from_parents(rk.to_device([[5, 9000]] * 4), rk.to_device([[-1, 0]] * 4))
    text, lens = rk.to_device(rng.integers(0, 9001, (4, 37))), rk.to_device([37, 0, -1, 20])
    settings = {
        "temperature": rk.to_device([0.7, 1, 0, 2], np.float32),
        "top_k": rk.to_device([40, 0, 0, 0]),
        "top_p": rk.to_device([0.9, 0.8, 0.5, 1], np.float32),
    }
    for dtype in DTYPES:
        logits = rk.to_device(normal(rng, (4, 2, 9001), dtype))
        rk.penalize_logits(logits, tree, text, lens, repetition_penalty=1.2, frequency_penalty=0.5, prompt_lens=9)
        rk.token_log_probs(logits, rk.sample_tokens(logits, seeds=1, **settings)).numpy()


PARTS = (sampling,)
