from functools import partial

import pytest

from tests import faulty
from tests.serving import serve


@pytest.fixture
def serve_faulty(checkpoint):
    return partial(serve, checkpoint("mistral"), backend=faulty.NAME, speculate=0)
