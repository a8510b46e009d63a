import sys
from contextlib import ExitStack

import pytest


@pytest.fixture
def card():
    """Puts a pretend card of some kind in, for the rest of the test."""
    from tests.cuda.pretend.card import inserted

    with ExitStack() as stack:
        yield lambda **kind: stack.enter_context(inserted(**kind))


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and "tests.cuda.pretend" in sys.modules:
        pytest.skip("Triton's interpreter gets bfloat16 wrong")
    return request.param
