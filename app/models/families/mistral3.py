"""Ministral 3, and a `mistral3` checkpoint, a Mistral or a Ministral 3 with a vision tower."""

from typing import Any

from ..loader import require_model_type
from ..rotary import scaled_context
from ..vision.pixtral import PixtralVision
from . import Family, llama


def check(config: Any) -> None:
    require_model_type(config, ("mistral", "ministral3"))
    llama.check(config)


FAMILY = Family(
    ("mistral3", "ministral3"),
    check,
    llama.build,
    scaled_context,
    vision=PixtralVision,
    prefixes=("language_model.", "model."),
    leftovers=("vision_tower.*", "multi_modal_projector.*"),
)
