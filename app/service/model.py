"""Everything that is loaded at start-up, as one value."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from ..backends.registry import automatic_backend, backend_class, start_or_spread
from ..chat import ChatFormat, probe_format, probe_markers
from ..errors import StartupError
from ..machine import collector_paused
from ..settings import DEFAULT_MODEL, Settings
from ..text.tokenizer import Tokenizer
from ..translation.kept import Alphabet
from ..translation.languages import Languages
from .defaults import Layer, checked_layer, checkpoint_layer, raised_for, sampling_layer, unheeded
from .parameters import LARGEST

if TYPE_CHECKING:
    from ..backends.base import Backend
    from ..models.checkpoint import Checkpoint
    from ..models.vision import Vision


logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Model:
    """A loaded backend with its tokenizer and its defaults."""

    settings: Settings
    checkpoint: Checkpoint
    backend_name: str
    backend: Backend[Any]
    tokenizer: Tokenizer
    alphabet: Alphabet
    chat_format: ChatFormat
    languages: Languages
    end_tokens: frozenset[int]
    turn_end: str  # the chat template's marker, if the vocabulary has no token for it
    decoder_start: int | None
    operator_defaults: Layer
    backend_defaults: Layer
    checkpoint_defaults: Layer
    sampling: Layer  # under a protocol that has its own defaults
    warnings: Sequence[str]  # that hold for every reply
    vision: Vision | None = None  # if it reads pictures

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def served_names(self) -> Sequence[str]:
        """Its names on OpenAI's routes. Replies give the first."""
        return self.settings.served_model_name or [self.name]

    @property
    def continues_text(self) -> bool:
        """Whether the reply to a plain string goes on from it, rather than answering it."""
        return not (self.backend.limits.encoder or self.backend.text_is_chat)

    @property
    def caches_prefixes(self) -> bool:
        return self.backend.limits.prefix_cache and self.settings.prefix_cache_tokens != 0

    def default_sources(self, protocol_defaults: Layer | None = None) -> list[Layer]:
        """Where default parameters come from, in order of precedence."""
        middle = self.backend_defaults
        # A translator or a summarizer decodes in its own way, whatever the protocol.
        if protocol_defaults is not None and not self.backend.limits.encoder:
            middle = {**self.sampling, **protocol_defaults}
        return [self.operator_defaults, middle, self.checkpoint_defaults]


def token_list(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []


def open_model(settings: Settings, check_others: Callable[[], None] = lambda: None) -> Checkpoint:
    """The checkpoint of MODEL_ID. What is wrong with the settings alone is said first.

    `check_others` may refuse the models beside it, before its weights are downloaded.
    """
    checked_layer(settings.generation_defaults, "GENERATION_DEFAULTS")
    if settings.prefix_cache_dir and settings.prefix_cache_tokens == 0:
        raise StartupError("PREFIX_CACHE_DIR needs the prefix cache, and PREFIX_CACHE_TOKENS is 0")
    if (name := settings.backend) == "handler":
        raise StartupError("BACKEND=handler is for `tokenmill serve` alone")
    chosen = None if name == "auto" else backend_class(name)
    if chosen:
        chosen.preflight(settings)
    model_id = settings.model_id or (chosen and chosen.default_model) or DEFAULT_MODEL
    return _open_checkpoint(model_id, settings, check_others)


def load_model(settings: Settings, checkpoint: Checkpoint | None = None) -> Model:
    checkpoint, name = checkpoint or open_model(settings), settings.backend
    operator_defaults = checked_layer(settings.generation_defaults, "GENERATION_DEFAULTS")
    if (checkpoint.folder / "handler.py").exists():
        logger.warning(
            "%s has a handler.py, which is not being run, so replies may differ from its own. "
            "To run it, set BACKEND=handler and TRUST_REMOTE_CODE=true",
            checkpoint.name,
        )
    pretrained, generation = checkpoint.load_tokenizer(), checkpoint.generation
    defaults, sampling = checkpoint_layer(generation), sampling_layer(generation)
    chosen = backend_class(name := automatic_backend(checkpoint) if name == "auto" else name)
    draft_model = None
    if settings.draft_model_id and settings.speculate != 0:
        from ..backends.draft import load_draft_model

        draft_model = load_draft_model(settings.draft_model_id, checkpoint, pretrained, settings)
    if settings.backend == "auto":
        name, backend = start_or_spread(name, checkpoint, settings)
    else:
        backend = chosen(checkpoint, settings)
    if draft_model and not backend.limits.draft_tokens:
        raise StartupError(f"the {name} backend checks no drafts; leave DRAFT_MODEL_ID unset")
    if settings.prefix_cache_dir and not backend.saves_prefixes:
        raise StartupError(
            f"the {name} backend has no prefix cache for this model; leave PREFIX_CACHE_DIR unset"
        )
    backend.draft_model = draft_model
    _log_unused(settings, name, backend)
    # A chat fine-tune often names its end of turn in only one of these places, or in none.
    named = [pretrained.eos_token_id, getattr(pretrained, "eot_token_id", None)]
    named += token_list(generation.get("eos_token_id"))
    markers = probe_markers(pretrained, [each for each in named if each is not None])
    ends = [each for each in markers.ends if 0 <= each < backend.limits.vocabulary]
    seq2seq = backend.limits.encoder
    chats = Languages(by_chat=bool(pretrained.chat_template))
    languages = _languages(checkpoint, pretrained) if seq2seq else chats
    warnings = [f"The checkpoint's `{key}` is not supported." for key in unheeded(generation)]
    if checkpoint.adapter and not chosen.takes_adapters:  # a plug-in may apply it by itself
        warnings.append("The backend may ignore the LoRA adapter that lies beside the weights.")
    for warning in warnings:
        logger.warning("%s", warning)
    special = [*ends, *markers.of_channels, *languages.codes.values()]
    tokenizer = Tokenizer(pretrained, special, markers.tags)
    return Model(
        settings,
        checkpoint,
        name,
        backend,
        tokenizer,
        Alphabet(tokenizer, ends),
        probe_format(tokenizer, ends),
        languages,
        frozenset(ends),
        markers.end_text,
        _decoder_start(generation) if seq2seq else None,
        operator_defaults,
        raised_for(generation, backend.defaults) if seq2seq else backend.defaults,
        defaults,
        sampling,
        warnings,
        _vision(backend, tokenizer),
    )


def _open_checkpoint(name: str, settings: Settings, check_others: Callable[[], None]) -> Checkpoint:
    """The libraries take seconds to import, while the port answers and the small files arrive."""
    with collector_paused():
        from ..models.hub import locate

        downloader = ThreadPoolExecutor(1, "download")
        files = downloader.submit(locate, name, settings.revision, settings.trust_remote_code)
        downloader.shutdown(wait=False)
        import torch

        from ..backends.devices import compile_common_kernels
        from ..models.shortcuts import import_transformers

        compile_common_kernels(settings)
        import_transformers()
        from ..backends.support import require_support
        from ..models.checkpoint import open_checkpoint
    if settings.threads:  # the sampler runs on the CPU even where the model does not
        torch.set_num_threads(settings.threads)
    check = partial(require_support, settings=settings)
    found = files.result()
    check_others()
    return open_checkpoint(name, settings.revision, settings.trust_remote_code, found, check)


def _vision(backend: Backend[Any], tokenizer: Tokenizer) -> Vision | None:
    def spell(token: int) -> str:
        return tokenizer.token_text(token) if token in range(tokenizer.size) else ""

    vision = backend.tower.kind(backend.checkpoint, spell) if backend.tower else None
    if vision and not (vision.placeholder and spell(vision.token)):
        backend.tower, backend.why_blind = None, "this model's tokenizer has no token for pictures"
        return None
    return vision


def _languages(checkpoint: Checkpoint, pretrained: Any) -> Languages:
    # transformers overwrites the config's `_name_or_path` when it loads one.
    config = json.loads((checkpoint.folder / "config.json").read_bytes())
    return Languages.of(pretrained, config, checkpoint.name)


def _decoder_start(generation: Layer) -> int:
    for name in ("decoder_start_token_id", "bos_token_id"):
        if generation.get(name) is not None:
            return int(generation[name])
    raise StartupError("the checkpoint's config has no decoder_start_token_id")


def _log_unused(settings: Settings, name: str, backend: Backend[Any]) -> None:
    limits = backend.limits
    used = {
        **dict.fromkeys(("speculate", "draft_model_id"), limits.draft_tokens),
        "prefix_cache_tokens": limits.prefix_cache,
        **dict.fromkeys(("max_picture", "picture_"), backend.tower),
        "prefix_cache_dir": backend.saves_prefixes,
        "neuron_": "neuron" in type(backend).__name__.lower(),
        **dict.fromkeys(("memory_", "max_memor", "max_episodes", "database_url"), backend.memory),
    }
    unused = [
        setting.upper()
        for setting, field in Settings.model_fields.items()
        if getattr(settings, setting) not in (field.default, 0, "none", LARGEST)  # or switched off
        and any(setting.startswith(start) and not use for start, use in used.items())
    ]
    if unused:
        logger.warning("The %s backend has no use for %s", name, ", ".join(unused))
