import pytest

from rtkernels.dispatch.run import plan_for
from rtkernels.runtime.device import get_device


@pytest.fixture(params=["portable", "hopper"])
def backend(request, cuda):
    if request.param == "hopper" and get_device().arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return request.param


@pytest.fixture
def many_sms(cuda, monkeypatch):
    """Work is divided as for an H100, on any GPU. The emulator otherwise has 4 SMs, so few units are split."""
    monkeypatch.setattr(get_device(), "sm_count", 132)
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()
