"""The models that a memory uses beside the one that generates."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from ..errors import StartupError
from ..service.embedding import Encoder
from ..service.encoders import Encoders
from ..settings import DEFAULT_EMBEDDER, DEFAULT_JUDGE, Settings
from . import judge
from .recall.encoders import MOST_TOKENS, Coder
from .recall.meaning import Embedder

logger = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")


class MemoryModels(NamedTuple):
    """Those that `MEMORY_EMBEDDER`, `MEMORY_JUDGE` and `MEMORY_RERANKER` name."""

    embedder: Embedder | None
    judge: Encoder | None
    reranker: Encoder | None


def load_memory_models(settings: Settings, encoders: Encoders) -> MemoryModels:
    judge_name = "none" if settings.memory_embedder.lower() == "none" else DEFAULT_JUDGE
    defaults = {"memory_embedder": DEFAULT_EMBEDDER, "memory_judge": judge_name}
    defaults["memory_reranker"] = "none"

    def embedder(names: str, setting: str) -> Embedder:
        load = partial(encoders.load, task="embed", setting=setting, length=MOST_TOKENS)
        return Embedder([Coder(load(name.strip())) for name in names.strip(", ").split(",")])

    def reranker(name: str, setting: str) -> Encoder:
        return encoders.load(name, "rerank", setting, MOST_TOKENS)

    def named(field: str, load: Callable[[str, str], Loaded], without: str) -> Loaded | None:
        """A default that cannot be fetched is done without. The operator's own choice is not."""
        name, before = getattr(settings, field) or defaults[field], len(encoders.loaded)
        try:
            wanted = settings.memory_episodes and name.lower() != "none"
            return load(name, field.upper()) if wanted else None
        except StartupError as error:
            if name != defaults[field]:
                raise
            del encoders.loaded[before:]
            logger.warning("%s: %s", without, error)
            return None

    layers = partial(encoders.load_layers, length=judge.MOST_TOKENS, depth=judge.DEPTH)
    return MemoryModels(
        named("memory_embedder", embedder, "Episodes will be recalled by their words alone"),
        named("memory_judge", layers, "No fact will be called outdated"),
        named("memory_reranker", reranker, "Episodes will not be reranked"),
    )
