"""Checkpoints that transformers 5 saved, for a transformers 4 that would misread them."""

from collections.abc import Mapping
from typing import Any

import transformers

from ..errors import StartupError

_IS_OLD = transformers.__version__.startswith("4.")


def old_rope_fields(config: Any) -> dict[str, Any]:
    """`rope_theta` and `rope_scaling`, if the config has only transformers 5's one key for both."""
    if not (parameters := dict(getattr(config, "rope_parameters", None) or {})):
        return {}
    if "rope_theta" not in parameters:
        raise StartupError("this config's `rope_parameters` need transformers 5")
    theta = parameters.pop("rope_theta")
    scaled = (parameters.get("rope_type") or parameters.get("type") or "default") != "default"
    partial = {key: parameters.pop(key) for key in parameters.keys() & {"partial_rotary_factor"}}
    return {"rope_theta": theta, "rope_scaling": parameters if scaled else None, **partial}


def config_overrides(config: Any) -> dict[str, Any]:
    """What the installed transformers must be told, since it ignores the keys that say so."""
    return old_rope_fields(config) if _IS_OLD else {}


def tokenizer_loader(saved: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and the options that read a tokenizer with this `tokenizer_config.json`.

    transformers 5 keeps all of a tokenizer in its `tokenizer.json`. The classes of version 4
    would put their own defaults over that, such as for a leading BOS.
    """
    if not (_IS_OLD and saved.get("backend") == "tokenizers"):
        return transformers.AutoTokenizer, {}
    options: dict[str, Any] = {}
    if isinstance(markers := saved.get("extra_special_tokens"), list):
        options = {"extra_special_tokens": {}, "additional_special_tokens": markers}
    return transformers.PreTrainedTokenizerFast, options
