"""Everything that is loaded at start-up, as one value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import StartupError
from ..settings import DEFAULT_MODEL, Settings
from ..text.tokenizer import Tokenizer
from .defaults import Layer, checked_layer, checkpoint_layer

if TYPE_CHECKING:
    from ..backends.base import Backend
    from ..models.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Model:
    """A loaded backend with its tokenizer and its defaults."""

    settings: Settings
    checkpoint: Checkpoint
    backend_name: str
    backend: Backend[Any]
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    decoder_start: int | None
    operator_defaults: Layer
    checkpoint_defaults: Layer

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def continues_text(self) -> bool:
        """Whether the reply to a plain string goes on from it, rather than answering it."""
        return not (self.backend.limits.encoder or self.backend.text_is_chat)

    def default_sources(self, protocol_defaults: Layer | None = None) -> list[Layer]:
        """Where default parameters come from, in order of precedence."""
        middle = self.backend.defaults if protocol_defaults is None else protocol_defaults
        return [self.operator_defaults, middle, self.checkpoint_defaults]


def token_list(value: int | list[int] | None) -> list[int]:
    return [value] if isinstance(value, int) else value or []


def load_model(settings: Settings) -> Model:
    operator_defaults = checked_layer(settings.generation_defaults, "GENERATION_DEFAULTS")
    # Importing torch takes seconds, during which the port should already answer.
    from ..backends.registry import automatic_backend, backend_class
    from ..models.checkpoint import open_checkpoint

    name = settings.backend
    chosen = None if name == "auto" else backend_class(name)
    if chosen:
        chosen.preflight(settings)
    model_id = settings.model_id or (chosen and chosen.default_model) or DEFAULT_MODEL
    checkpoint = open_checkpoint(model_id, settings.revision, settings.trust_remote_code)
    pretrained, generation = checkpoint.load_tokenizer(), checkpoint.generation
    defaults = checkpoint_layer(generation)
    if chosen is None:
        chosen = backend_class(name := automatic_backend(checkpoint))
    backend = chosen(checkpoint, settings)
    ends = token_list(generation.get("eos_token_id")) or token_list(pretrained.eos_token_id)
    ends = [token for token in ends if 0 <= token < backend.limits.vocabulary]
    start = None
    if backend.limits.encoder:
        start = generation.get("decoder_start_token_id")
        start = generation.get("bos_token_id") if start is None else start
        if start is None:
            raise StartupError("the checkpoint's config has no decoder_start_token_id")
    tokenizer = Tokenizer(pretrained, ends)
    return Model(
        settings,
        checkpoint,
        name,
        backend,
        tokenizer,
        frozenset(ends),
        start,
        operator_defaults,
        defaults,
    )
