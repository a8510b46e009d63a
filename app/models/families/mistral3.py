"""Ministral 3, and the language model of a `mistral3` checkpoint, which also reads images."""

from typing import Any

from ..loader import Loader, require_model_type
from ..rotary import scaled_context
from ..transformer import Transformer
from . import Family, llama


def check(whole: Any) -> None:
    require_model_type(config := whole.get_text_config(), ("mistral", "ministral3"))
    llama.check(config)


def build(whole: Any, load: Loader, context: int) -> Transformer:
    # Either config may be the one that ties them. A head that is stored is used all the same.
    config = whole.get_text_config()
    config.tie_word_embeddings = config.tie_word_embeddings or whole.tie_word_embeddings
    return llama.build(config, load, context)


FAMILY = Family(
    ("mistral3", "ministral3"),
    check,
    build,
    lambda whole, wanted: scaled_context(whole.get_text_config(), wanted),
    prefixes=("language_model.", "model."),
    leftovers=("vision_tower.*", "multi_modal_projector.*"),
)
