import pytest


def downloaded(name):
    """The model's name, once it is in the hub's cache. With no way to get it, the test skips."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    return name
