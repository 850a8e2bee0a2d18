"""Which torch operators a capture of ours warns of. Host tensors stand in; test_frameworks.py has real ones."""

import warnings

import pytest

import rtkernels as rk
from rtkernels.runtime import uncaptured

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize("redirected", [False, True])
def test_only_work_that_is_captured_and_allocates_nothing_is_quiet(redirected, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(uncaptured, "_holds_gpu_tensor", lambda value: True)
    monkeypatch.setattr(uncaptured, "capturing_stream", lambda device: redirected)
    x, y = torch.ones(4, 4), torch.ones(4, 4)
    in_place = [lambda: x.add_(1), lambda: torch.mul(x, 2, out=y), lambda: y.copy_(x), y.zero_, lambda: y.fill_(1)]
    allocating = [lambda: x + 1, lambda: torch.cumsum(x, 0, out=y)]
    with rk.capture():
        for work in (*in_place, *allocating):
            with warnings.catch_warnings(record=True, action="always") as caught:
                work()
            expected = "left out" if not redirected else "keep its memory" if work in allocating else None
            assert [expected in str(warning.message) for warning in caught] == [True] * (expected is not None)
