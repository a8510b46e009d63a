from functools import partial

import pytest

from tests.postgres import postgres_server
from tests.serving import serve


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/memories.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def start(checkpoint, tmp_path):
    return partial(serve, model=checkpoint("mistral"), backend="memory", data_dir=tmp_path)
