"""The registry, which finds a backend class by name and imports only the one that is chosen."""

from __future__ import annotations

import logging
import pkgutil
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from ..errors import ModelTooLargeError, StartupError, UnsupportedModelError
from .base import Backend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "tokenmill.backends"
BUILT_IN = {
    "decoder": "tokenmill.backends.decoder:DecoderBackend",
    "seq2seq": "tokenmill.backends.seq2seq:Seq2SeqBackend",
    "memory": "tokenmill.backends.memory:MemoryBackend",
    "neuron": "tokenmill.backends.neuron:NeuronBackend",
    "transformers": "tokenmill.backends.transformers:TransformersBackend",
}


def backend_class(name: str) -> type[Backend[Any]]:
    """The class for a built-in name, a plug-in's entry point, or `module:Class`."""
    plug_ins = () if name in BUILT_IN else entry_points(group=ENTRY_POINT_GROUP)  # slow to list
    known = {entry.name: entry.value for entry in plug_ins} | BUILT_IN
    if name not in known and ":" not in name:
        raise StartupError(
            f"BACKEND {name!r} is unknown; leave it unset, as for any embedding model or reranker, "
            f"or use {', '.join(sorted([*known, 'handler']))} or module:Class"
        )
    try:
        found = pkgutil.resolve_name(known.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise StartupError(
            f"BACKEND {name!r} cannot be imported: {error}; install its package, or put its folder "
            "on PYTHONPATH"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise StartupError(f"BACKEND {name!r} is not a subclass of tokenmill.backends.base.Backend")
    return found


def own_backend(checkpoint: Checkpoint) -> str:
    """The backend whose network covers this config, or else `transformers`."""
    from ..models.families import family_of

    config = checkpoint.config
    try:
        family_of(config, config.is_encoder_decoder)
    except UnsupportedModelError as reason:
        if checkpoint.gguf_file:
            raise
        logger.info("Running on transformers, since our own networks do not apply: %s", reason)
        return "transformers"
    return "seq2seq" if config.is_encoder_decoder else "decoder"


def asks_for_memory(checkpoint: Checkpoint) -> bool:
    saved = (checkpoint.folder / "memory_buffer.pt").exists()
    return saved or hasattr(checkpoint.config, "memory_size")


def automatic_backend(checkpoint: Checkpoint) -> str:
    name = "memory" if asks_for_memory(checkpoint) else own_backend(checkpoint)
    logger.info("Chose the %s backend for model_type %r", name, checkpoint.config.model_type)
    return name


def start_or_spread(
    name: str, checkpoint: Checkpoint, settings: Settings
) -> tuple[str, Backend[Any]]:
    """Start a backend that we chose. A decoder too large for one GPU goes to `transformers`."""
    import torch

    try:
        return name, backend_class(name)(checkpoint, settings)
    except ModelTooLargeError:
        several = settings.device in ("auto", "cuda") and torch.cuda.device_count() > 1
        only_ours = checkpoint.gguf_file or settings.quantize in ("int8", "int4")
        if name != "decoder" or only_ours or not several:
            raise
    logger.info("The model is too large for one GPU; transformers will spread it")
    return "transformers", backend_class("transformers")(checkpoint, settings)
