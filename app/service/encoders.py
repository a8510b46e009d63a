"""The encoders of one server: which there are, and how each is checked and loaded."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from ..contracts import Task
from ..errors import NotFoundError, StartupError
from ..models.recipe import KINDS, SETTINGS, read_recipe, task_of
from ..settings import Settings
from ..workers import Workers
from .bridge import Bridge
from .embedding import Encoder
from .prepare.texts import TextReader

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..models.hub import Files, Remote

logger = logging.getLogger(__name__)

# What an encoder is balanced on. Special tokens are a good share of these, as of any short text.
SAMPLES = ["", "water", "A dog ran home.", "Why, in 1950, did so few of them leave the city?"]


class Encoders:
    """Every loaded encoder, and among them the one that is served for each task."""

    def __init__(self, settings: Settings, bridge: Bridge, workers: Workers) -> None:
        self._settings, self._bridge, self._workers = settings, bridge, workers
        self.loaded: list[Encoder] = []
        self.served: dict[Task, Encoder] = {}
        self._found: dict[str, Files | Remote] = {}  # by name, so that the hub is asked once
        # These speak of MODEL_ID. Fewer bits for that are no wish for worse vectors.
        own = {"backend": "auto", "max_batch_size": None, "max_batch_prefill_tokens": None}
        own["quantize"] = "none" if settings.quantize == "none" else "auto"
        self._beside = settings.model_copy(update=own)

    def serving(self, task: Task) -> Encoder:
        if task not in self.served:
            raise NotFoundError(f"no {KINDS[task]} is loaded; set {SETTINGS[task]}")
        return self.served[task]

    def cannot_generate(self) -> NotFoundError:
        main = next(iter(self.served.values()))
        return NotFoundError(
            f"{main.name} generates nothing: it is the {KINDS[main.task]}. To have both, name it "
            f"as {SETTINGS[main.task]}, and a language model as MODEL_ID"
        )

    def close(self) -> None:
        self.loaded, self.served = [], {}

    def check_served(self) -> None:
        """Refuse those that the settings name beside MODEL_ID, before any weights download."""
        from ..backends.support import require_task
        from ..models.checkpoint import preview_of
        from ..models.hub import locate

        settings = self._beside
        for task, setting in SETTINGS.items():
            if name := getattr(settings, setting.lower()):
                with _said_of(setting):
                    found = self._found[name] = locate(name, None, settings.trust_remote_code)
                    preview = preview_of(name, found, settings.trust_remote_code)
                    require_task(preview, task, self._as_served(task, settings))

    def load_served(self, main: Checkpoint | None) -> None:
        """Load those that the settings name. `main` is MODEL_ID, if that is an encoder."""
        settings = self._settings
        if main:
            limits = {"MAX_INPUT_TOKENS": settings.max_input_tokens}
            limits["MAX_TOTAL_TOKENS"] = settings.max_total_tokens
            length, setting = min(((n, x) for x, n in limits.items() if n), default=(None, ""))
            names = settings.served_model_name
            task = task_of(main.folder)
            encoder = self._load(main, task, self._as_served(task, settings), names, length)
            if length and length > (most := encoder.reader.limit):
                raise StartupError(f"{setting} is {length}, but the model reads {most}")
            self.served[encoder.task] = encoder
        for task, setting in SETTINGS.items():
            if not (name := getattr(settings, setting.lower())):
                continue
            if task in self.served:
                raise StartupError(f"MODEL_ID is the {KINDS[task]} already; leave {setting} unset")
            self.served[task] = self._open(name, task, setting, self._as_served(task, self._beside))
        for encoder in self.served.values():
            what = f"{KINDS[encoder.task]} {encoder.name} ({encoder.backend.description})"
            logger.info("Loaded the %s, for texts of up to %d tokens", what, encoder.reader.limit)

    def load(self, name: str, task: Task, setting: str, length: int | None = None) -> Encoder:
        """Load the model that `setting` names. `length` replaces its own limit on a text."""
        return self._open(name, task, setting, self._beside, length)

    def load_layers(self, name: str, setting: str, length: int, depth: float) -> Encoder:
        """Load any encoder to give its mean hidden state after that share of its layers."""
        return self._open(name, "embed", setting, self._beside, length, depth)

    @contextmanager
    def room_kept(self) -> Iterator[None]:
        """Keep a KV pool that is made meanwhile out of the memory that the encoders work in."""
        largest = max((x.backend for x in self.loaded), key=lambda x: x.step_bytes, default=None)
        with largest.room_kept() if largest else nullcontext():
            yield

    def _as_served(self, task: Task, settings: Settings) -> Settings:
        """A reranker is rounded only on request, since near ties would change places."""
        from ..backends.devices import choose_device

        rounds = task != "rerank" or self._settings.quantize in ("int8", "int4")
        keeps = rounds or choose_device(settings)[0].type != "cpu"
        return settings if keeps else settings.model_copy(update={"quantize": "none"})

    def _open(
        self,
        name: str,
        task: Task,
        setting: str,
        own: Settings,
        length: int | None = None,
        depth: float | None = None,
    ) -> Encoder:
        from ..backends.support import require_task
        from ..models.checkpoint import open_checkpoint

        found = self._found.pop(name, None)
        check = partial(require_task, task=None if depth else task, settings=own)
        with _said_of(setting):
            checkpoint = open_checkpoint(name, None, own.trust_remote_code, found, check)
            return self._load(checkpoint, task, own, (), length, depth)

    def _load(
        self,
        checkpoint: Checkpoint,
        task: Task,
        settings: Settings,
        names: Sequence[str],
        length: int | None,
        depth: float | None = None,
    ) -> Encoder:
        from ..backends.encoder import EncoderBackend

        if checkpoint.adapter:
            raise StartupError(f"{checkpoint.name} has a LoRA adapter; merge it into the model")
        recipe = read_recipe(checkpoint.folder, checkpoint.name)
        pretrained = checkpoint.load_tokenizer()
        stated = recipe.length or pretrained.model_max_length  # which is huge for none
        settings = settings.model_copy(update={"max_text_tokens": length} if length else {})
        length = length or (stated if stated < 1e9 else None)
        samples = pretrained(SAMPLES)["input_ids"]
        backend = EncoderBackend(checkpoint, settings, recipe, length, samples, depth)
        limit, pairs = backend.limits.context, task == "rerank"
        reader = TextReader(pretrained, recipe, limit, pairs, settings.auto_truncate)
        key, names = str(len(self.loaded)), names or [checkpoint.name]
        self.loaded.append(Encoder(key, task, names, backend, reader, self._bridge, self._workers))
        return self.loaded[-1]


@contextmanager
def _said_of(setting: str) -> Iterator[None]:
    """Word a start-up error for this setting, where it speaks of MODEL_ID or of none."""
    try:
        yield
    except StartupError as error:
        message = re.sub(r"\bMODEL_ID\b", setting, str(error))
        raise StartupError(message if setting in message else f"{setting}: {message}") from error
