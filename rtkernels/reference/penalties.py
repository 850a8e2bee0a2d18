"""Repetition, presence and frequency penalties over each node's history, in float32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def penalize_logits(
    logits: Array,
    node_tokens: Array,
    depths: Array,
    mask: Array,
    text: Array,
    prefix_lens: Array,
    prompt_lens: Array,
    repetition: Array,
    presence: Array,
    frequency: Array,
) -> None:
    _, nodes, vocab = logits.shape
    columns = np.arange(nodes)
    for request, node in np.ndindex(logits.shape[:2]):
        prefix, on_path = int(prefix_lens[request]), mask[request, node, columns // 32] >> columns % 32 & 1 == 1
        if prefix < 0 or not on_path[node]:
            continue
        history = np.append(text[request, :prefix], node_tokens[request, on_path])
        generated = np.append(np.arange(prefix), prefix + depths[request, on_path]) >= prompt_lens[request]
        known = (history >= 0) & (history < vocab)
        tokens, which = np.unique(history[known], return_inverse=True)
        counts = np.bincount(which, generated[known]).astype(np.float32)
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            values = logits[request, node, tokens].astype(np.float32)
            values = np.where(values < 0, values * repetition[request], values / repetition[request])
            values = np.where(counts > 0, values - frequency[request] * counts - presence[request], values)
            logits[request, node, tokens] = values
