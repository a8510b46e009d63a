"""Idefics3 and SmolVLM: a Llama with a vision tower."""

from typing import Any

from ..loader import require_model_type
from ..rotary import scaled_context
from ..vision.idefics3 import Idefics3Vision
from . import Family, llama


def check(config: Any) -> None:
    require_model_type(config, ("llama",))
    llama.check(config)


FAMILY = Family(
    ("idefics3", "smolvlm"),
    check,
    llama.build,
    scaled_context,
    vision=Idefics3Vision,
    prefixes=("text_model.",),
    leftovers=("vision_model.*", "connector.*", *llama.FAMILY.leftovers),
)
