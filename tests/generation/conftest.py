import pytest


@pytest.fixture(scope="module")
def llama():
    from tests.generation.models import tiny

    return tiny()
