"""The draft model: DRAFT_MODEL_ID, as a second backend with a small pool of its own."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from ..errors import StartupError, UnsupportedModelError
from ..models.checkpoint import Checkpoint, Preview, open_checkpoint
from ..models.families import family_of, text_config
from .decoder import DecoderBackend
from .paged import PagedBackend, longest_draft
from .seq2seq import Seq2SeqBackend
from .support import require_room_for

if TYPE_CHECKING:
    from ..settings import Settings

logger = logging.getLogger(__name__)

ROWS = 2  # only so many jobs draft at once
LONGEST_CONTEXT = 16384  # further on in a longer one, a job has prompt lookup alone
STEP_TOKENS = 128  # what a stream waits for at a time, while the draft model reads its prompt


def load_draft_model(
    name: str, target: Checkpoint, tokenizer: Any, settings: Settings
) -> PagedBackend:
    """Call this before the target is loaded, since on a GPU its pool takes all that is left."""
    encoder, checked = target.config.is_encoder_decoder, []

    def check(preview: Preview) -> None:
        if draft := preview.checkpoint:
            try:
                family_of(draft.config, encoder)
            except UnsupportedModelError as reason:
                raise StartupError(
                    f"DRAFT_MODEL_ID {name} cannot draft for {target.name}: {reason}"
                ) from reason
            _require_same_vocabulary(draft, target, tokenizer)
            checked.append(draft)
        require_room_for(preview, settings)

    checkpoint = open_checkpoint(name, None, settings.trust_remote_code, check=check)
    if not checked:  # a GGUF file has its config and its vocabulary inside
        check(Preview(name, checkpoint))
    family = family_of(config := checkpoint.config, encoder)
    positions = family.positions(text_config(config), None) or LONGEST_CONTEXT
    context = min(positions, settings.max_total_tokens or LONGEST_CONTEXT, LONGEST_CONTEXT)
    limits: dict[str, Any] = {
        "max_total_tokens": context,
        "max_input_tokens": None,
        "max_batch_size": ROWS,
        "max_beams": 1,
        "max_batch_total_tokens": None,
        "max_batch_prefill_tokens": STEP_TOKENS,
        "speculate": 0,
        "lora_adapters": {},
        "max_pictures": 0,
        "prefix_cache_dir": None,  # its prompt is cheap, and no first token waits for it
    }
    own, longest = settings.model_copy(update=limits), longest_draft(settings)
    # It runs a token past its draft, and may have to take them all back.
    backend = (
        Seq2SeqBackend(checkpoint, own) if encoder else DecoderBackend(checkpoint, own, longest + 2)
    )
    logger.info("Drafting with %s", name)
    return backend


def _require_same_vocabulary(draft: Checkpoint, target: Checkpoint, tokenizer: Any) -> None:
    """Each token must have one id in both. The configs may pad to different sizes."""
    ours, theirs = tokenizer.get_vocab(), draft.load_tokenizer().get_vocab()
    if different := sorted(ours.items() ^ theirs.items(), key=lambda entry: entry[1]):
        raise StartupError(
            f"DRAFT_MODEL_ID {draft.name} has another vocabulary than {target.name}: "
            f"{len(theirs)} tokens against {len(ours)}, which first differ at id {different[0][1]}"
        )
