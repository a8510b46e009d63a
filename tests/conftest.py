import gc
import os
import random
import sys
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import settings

from tests import oracle, tiny, translators
from tests.encoders import models as encoders
from tests.serving import CHAT_MODEL, serve
from tokenmill.launcher import FOREIGN_NAMES
from tokenmill.machine import release_memory
from tokenmill.service.prepare import requests
from tokenmill.settings import Settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")

# Settings that this shell happens to have must not reach the servers under test.
for name in {*Settings.model_fields, *FOREIGN_NAMES} - {"huggingface_hub_cache"}:
    os.environ.pop(name.upper(), None)


def pytest_collection_modifyitems(items):
    """The long files go first, so that no core is left idle while the last of them ends."""
    long = ("deploy/", "docs/", "kernels/", "limits/", "pages/", "tools/", "test_real_", "openapi")
    items.sort(key=lambda item: not any(part in item.location[0] for part in long))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("pretend") and "tests.cuda.pretend" not in sys.modules:
        pytest.skip("needs the pretend device")
    torch.manual_seed(0)
    # Unseeded requests still differ from each other, but a test draws the same ones at every run.
    requests.secrets = SimpleNamespace(randbits=random.Random(item.name).getrandbits)


def _giving_memory_back():
    """Each server freezes the heap, so that the models of earlier tests would never be freed."""
    before = psutil.Process().memory_info().rss
    yield
    if psutil.Process().memory_info().rss - before > 300 << 20:  # worth a full collection
        oracle.reference.cache_clear()
        gc.unfreeze()
        release_memory()
        gc.freeze()


_after_each_module = pytest.fixture(_giving_memory_back, scope="module", autouse=True)
large_model = pytest.fixture(_giving_memory_back, name="large_model")  # which must go at once


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small random model of one of `tiny.VARIANTS`."""
    return cache(lambda variant: tiny.save(variant, tmp_path_factory.mktemp(variant)))


@pytest.fixture(scope="session")
def with_eyes(tmp_path_factory):
    """The folder of a small random model of one of `tests.pictures.models.VARIANTS`."""
    from tests.pictures import models  # it needs Pillow

    return cache(lambda variant: models.save(variant, tmp_path_factory.mktemp(variant)))


@pytest.fixture(scope="session")
def translator(tmp_path_factory):
    """The folder of a small random translator with its family's own tokenizer."""
    return cache(lambda kind: translators.save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def beside(tmp_path_factory):
    """The settings that put a small random embedding model and reranker beside MODEL_ID."""
    return {
        "embedding_model_id": str(encoders.save("bert", tmp_path_factory.mktemp("embedder"))),
        "rerank_model_id": str(
            encoders.save("bert", tmp_path_factory.mktemp("reranker"), encoders.CLASSIFIER)
        ),
    }


@pytest.fixture(scope="session")
def lasting_server():
    with ExitStack() as stack:
        clients = []

        @cache
        def get(model, **options):
            clients.append(stack.enter_context(serve(model, **options)))
            return clients[-1]

        yield get
        for client in clients:  # so that they stop side by side
            client.server.should_exit = True


@pytest.fixture
def shared(lasting_server):
    """Servers that outlive the test, each of which must be none the worse for it."""
    used = []

    def get(model, **options):
        used.append(lasting_server(model, **options))
        return used[-1]

    yield get
    for client in used:
        client.assert_unharmed()


@pytest.fixture
def small(shared, checkpoint):
    """A random Mistral on the int8 path, with a SentencePiece-like tokenizer."""
    return shared(checkpoint("mistral"))


@pytest.fixture
def real(shared):
    return shared(CHAT_MODEL)
