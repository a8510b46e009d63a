"""All that an `AsyncLLM` loads, and the order in which it does."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..backends.base import Backend
from ..backends.registry import asks_for_memory
from ..contracts import Runner
from ..errors import InvalidRequestError, StartupError
from ..grammar import Grammars
from ..machine import trim_heap
from ..service.bridge import Bridge
from ..service.encoders import Encoders
from ..service.generation import Generator
from ..service.model import load_model, open_model
from ..service.parameters import Parameters
from ..service.pictures import PictureEncoder
from ..service.stored import ResponseStore
from ..settings import Settings
from ..telemetry.metrics import Metrics
from ..workers import Workers

if TYPE_CHECKING:  # they import torch, which must wait until a server's port is open
    from ..memory.manager import MemoryManager
    from ..memory.models import MemoryModels
    from ..models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


class Models:
    """The model that generates, any encoders and any memories. The bridge's start loads them."""

    def __init__(
        self, settings: Settings, workers: Workers, metrics: Metrics, responses: ResponseStore
    ) -> None:
        self._settings, self._workers = settings, workers
        self._metrics, self._responses = metrics, responses
        self.bridge = Bridge(self._load, metrics.observe_step)
        self.encoders = Encoders(settings, self.bridge, workers)
        self.generator: Generator | None = None  # stays so if MODEL_ID is an encoder
        self.memories: MemoryManager | None = None

    async def finish_loading(self) -> None:
        """Do the part that needs the engine running."""
        trim_heap()  # of the tensors that loading converted
        if self.memories:
            await self.memories.start()
        try:  # defaults that no request could run with are the operator's mistake
            if self.generator:
                await self.generator.check(Parameters())
        except InvalidRequestError as error:
            if self._settings.generation_defaults:
                raise StartupError(f"GENERATION_DEFAULTS: {error}") from error
            logger.warning("Requests must override the default parameters: %s", error)

    def close(self) -> None:
        if self.generator:
            self.generator.grammars.close()
            self.generator.pictures.close()
        if self.memories:
            self.memories.close()
        self.generator = self.memories = None
        self.encoders.close()

    def _load(self) -> Mapping[str, Runner]:
        """This runs on the engine's thread. A KV pool comes last, since it fills a GPU."""
        checkpoint = open_model(self._settings, self.encoders.check_served)
        from ..backends.support import is_encoder

        encodes = is_encoder(checkpoint, self._settings)
        self.encoders.load_served(checkpoint if encodes else None)
        backends: dict[str, Backend[Any]] = (
            {} if encodes else {"": self._load_generator(checkpoint)}
        )
        backends.update((each.key, each.backend) for each in self.encoders.loaded)
        return backends

    def _load_generator(self, checkpoint: Checkpoint) -> Backend[Any]:
        name = self._settings.backend
        remembers = name == "memory" or (name == "auto" and asks_for_memory(checkpoint))
        recall = self._load_recall() if remembers else None
        with self.encoders.room_kept():
            model = load_model(self._settings, checkpoint)
        if model.backend.memory:
            from ..memory.manager import MemoryManager

            recall = recall or self._load_recall()  # a plug-in tells only now that it remembers
            self.memories = MemoryManager(model, self.bridge, recall, self._responses)
        hook = self.memories.open_hook if self.memories else None
        grammars = Grammars(model.tokenizer, model.backend.limits.vocabulary)
        self.generator = Generator(
            model, self.bridge, self._workers, grammars, self._metrics, PictureEncoder(model), hook
        )
        return model.backend

    def _load_recall(self) -> MemoryModels:
        from ..memory.models import load_memory_models

        self._settings.check_memories_are_guarded()
        return load_memory_models(self._settings, self.encoders)
