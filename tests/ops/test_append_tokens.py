import numpy as np
import pytest

import rtkernels as rk


def test_requests_go_on_or_end(device):
    """They go on, stop, run out, fill their row, and are padding."""
    emitted = np.int32([[1, 2, -1], [3, 9, -1], [4, 5, 6], [7, 8, 1], [2, 2, 2]])
    accepted = rk.Accepted(np.int32([2, 2, 3, 3, 3]), None, emitted, None)
    text, lengths, remaining = np.zeros((5, 6), np.int32), np.int32([1, 0, 0, 3, -1]), np.int32([5, 5, 3, 5, 4])
    rk.append_tokens(accepted, text, lengths, remaining, stop_tokens=[9], device=device)
    assert text.tolist() == [[0, 0, 1, 2, 0, 0], [0, 3, 9, 0, 0, 0], [0, 4, 5, 6, 0, 0], [0, 0, 0, 0, 7, 8], [0] * 6]
    assert (lengths.tolist(), remaining.tolist()) == ([3, -1, -1, -1, -1], [3, 0, 0, 0, 4])


def test_the_kernel_equals_the_reference(cuda):
    rng = np.random.default_rng(0)
    accepted = rk.Accepted(rng.integers(0, 66, 200), None, rng.integers(0, 300, (200, 65)), None)
    state = [rng.integers(-9, 150, shape, np.int32) for shape in ((200, 140), 200, 200)]
    copies = [array.copy() for array in state]
    for arrays, where in ((state, cuda), (copies, "cpu")):
        rk.append_tokens(accepted, *arrays, stop_tokens=[3, 4], device=where)
    assert all(map(np.array_equal, state, copies)) and (state[1] > 0).any()


def test_a_wrong_shape_is_named(device):
    accepted, rows = rk.Accepted(1, None, np.zeros((2, 3), int), None), np.zeros(2, np.int32)
    with pytest.raises(ValueError, match=r"text has shape \[2\]"):
        rk.append_tokens(accepted, rows, rows, rows, device=device)
