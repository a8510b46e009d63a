import pytest


@pytest.fixture
def seeing(shared, with_eyes):
    """A random SmolVLM on the int8 path."""
    return shared(with_eyes("idefics3"))
