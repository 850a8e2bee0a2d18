import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """The device of a test's tensors. torch can't use the emulator."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this torch is built without CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param
