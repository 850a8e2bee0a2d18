"""Each request's text, from step to step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def append_tokens(
    counts: Array, emitted: Array, text: Array, lengths: Array, remaining: Array, stop_tokens: Sequence[int]
) -> None:
    for b in np.flatnonzero(lengths >= 0):
        free = text[b, int(lengths[b]) + 1 :]
        new = emitted[b, : counts[b]][: len(free)]
        free[: len(new)] = new
        ends = np.isin(new, stop_tokens).any() or len(new) >= remaining[b] or len(new) == len(free)
        lengths[b], remaining[b] = (-1, 0) if ends else (lengths[b] + len(new), remaining[b] - len(new))
