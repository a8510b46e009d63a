"""Ministral 3, and the language model of a `mistral3` checkpoint, which also reads images."""

from typing import Any

from ..loader import require_model_type
from ..rotary import scaled_context
from . import Family, llama


def check(config: Any) -> None:
    require_model_type(config, ("mistral", "ministral3"))
    llama.check(config)


FAMILY = Family(
    ("mistral3", "ministral3"),
    check,
    llama.build,
    scaled_context,
    prefixes=("language_model.", "model."),
    leftovers=("vision_tower.*", "multi_modal_projector.*"),
)
