"""A backend's vision tower: whether there is one, and the thread on which it loads and runs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from ..contracts import Floats
from ..errors import GenerationError
from ..kernels.interface import Kernels
from ..kernels.reference import ReferenceKernels
from ..machine import trim_heap
from ..models.adapters import Adapter
from ..models.families import Family
from ..models.sources import Weights
from ..models.vision import Tower, TowerWeights, Vision, within
from .devices import choose_kernels

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

logger = logging.getLogger(__name__)

WORKING_BYTES = 3 << 29  # on a GPU, for the activations of a picture of 4,096 tokens
MOST_ROOM = 1 / 3  # of the memory that is to spare. A tower that needs more runs on the CPU
# For a family whose tokens grow with a picture, where MAX_PICTURE_TOKENS is not set. A tower's time
# grows with their square, and a phone's photo would have some 12,000.
USUAL_TOKENS = {"cpu": 1024, "cuda": 4096}


def why_blind(
    family: Family, checkpoint: Checkpoint, weights: Weights, settings: Settings
) -> str | None:
    """Why a model of this family cannot be given pictures, if it cannot."""
    if checkpoint.gguf_file:
        return "a GGUF model takes text alone; for pictures, serve its safetensors"
    has_eyes = getattr(checkpoint.config, "vision_config", None) is not None
    if not (family.vision and has_eyes and within(weights, family.vision.parts)):
        return f"{checkpoint.name} takes text alone; for pictures, serve a model such as SmolVLM"
    if not settings.max_pictures:
        return "this server takes no pictures (MAX_PICTURES is 0)"
    if not find_spec("PIL"):
        return "pictures need Pillow; install tokenmill with its `pictures` extra, and restart"
    return None


class TowerRunner:
    """The tower of one model, which is loaded at the first picture. Any thread may call it."""

    def __init__(
        self,
        family: Family,
        weights: Weights,
        settings: Settings,
        adapters: Mapping[Hashable, Adapter],
    ) -> None:
        assert family.vision
        self.kind, self._float16_overflows = family.vision, family.float16_overflows
        self._weights = sum(weights.contents(n)[1] for n in within(weights, self.kind.parts))
        self._settings, self._on_cpu = settings, True
        self._adapters = {  # by `Request.variant`: what each changes of the tower, if anything
            variant: Adapter(each.name, {name: each.updates[name] for name in layers}, {})
            for variant, each in adapters.items()
            if (layers := within(each.updates, self.kind.parts))
        }
        self._loaded: tuple[str, Tower] | None = None  # with its `version`
        self._lock = threading.Lock()

    def keep_room(self, free: int, dtype: torch.dtype) -> int:
        """Choose the GPU if it has room, and return the bytes that the KV pool must leave."""
        needed = self._weights * dtype.itemsize + WORKING_BYTES
        self._on_cpu = needed > MOST_ROOM * free
        if self._on_cpu:
            logger.info("The GPU has little room, so pictures will be encoded on the CPU")
        return 0 if self._on_cpu else needed

    @property
    def most_tokens(self) -> int:
        """That a picture is to have."""
        usual = USUAL_TOKENS["cpu" if self._on_cpu else "cuda"] if self.kind.grows else 1 << 30
        return self._settings.max_picture_tokens or usual

    def version(self, variant: Hashable) -> str:
        """What differs between two variants if their vectors do."""
        return repr(variant) if variant in self._adapters else ""

    def __call__(
        self,
        vision: Vision,
        inputs: Mapping[str, Any],
        variant: Hashable,
        between_layers: Callable[[], None],
    ) -> Floats:
        @torch.inference_mode()
        def run() -> Floats:
            between_layers()
            vectors = self._tower(vision, variant)(inputs, between_layers).float().cpu()
            if not vectors.isfinite().all():
                raise GenerationError("the vision tower overflowed; set DTYPE=bfloat16 or float32")
            return vectors.numpy()

        while not self._lock.acquire(timeout=0.1):
            between_layers()
        try:
            # A thread of its own takes its OpenMP pool with it when it ends. While there are two
            # pools, the engine's threads spin less before they sleep, which slows every step.
            with ThreadPoolExecutor(1, "tower") as thread:
                return thread.submit(run).result()
        finally:
            self._lock.release()

    def _tower(self, vision: Vision, variant: Hashable) -> Tower:
        """The tower for that variant, loaded if need be, and ready to run on the calling thread."""
        kernels, version = self._kernels(), self.version(variant)
        if not self._loaded or self._loaded[0] != version:
            self._loaded = None  # there is room for one
            stored, adapter = vision.checkpoint.open_weights(), self._adapters.get(variant)
            tower = vision.load(TowerWeights(stored, adapter, vision.renames), kernels)
            self._loaded = version, tower
            trim_heap()
            logger.info("Loaded the vision tower on %s", kernels.device)
        return self._loaded[1]

    def _kernels(self) -> Kernels:
        """Choosing them also gives the calling thread its device and its number of threads."""
        own = {"quantize": "none"}
        if self._on_cpu:
            rounds = self._settings.quantize != "none"
            own = {"device": "cpu", "dtype": "auto", "quantize": "auto" if rounds else "none"}
        settings = self._settings.model_copy(update=own)
        kernels = choose_kernels(settings, self._float16_overflows, for_tower=True)
        return kernels if kernels.thread_safe else ReferenceKernels()
