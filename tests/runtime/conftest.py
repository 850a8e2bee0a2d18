import pytest

import rtkernels as rk
from tests.support import late_copy


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    late_copy(rk.empty(1), rk.empty(1), ms=0)  # loading a kernel may wait for the GPU, which would hide a missing order
    return torch
