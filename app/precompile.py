"""`tokenmill compile`, which downloads and compiles now what a first start otherwise would."""

import logging

from .api import LLM
from .errors import StartupError
from .settings import Settings

logger = logging.getLogger(__name__)


def precompile(settings: Settings) -> None:
    if settings.backend == "handler":
        raise StartupError("BACKEND=handler has nothing to compile")
    if settings.backend == "neuron":
        from .backends.neuron import fill_graph_cache

        logger.info("The graphs are in %s", fill_graph_cache(settings))
    else:
        with LLM(settings) as llm:
            logger.info("The caches are warm for %s", llm.info.runtime)
