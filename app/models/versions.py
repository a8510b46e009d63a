"""Checkpoints that one version of transformers saved, and another would misread."""

from pathlib import Path
from typing import Any

import ijson
import transformers

from ..errors import StartupError
from .sources.safetensors import read_json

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


def read_tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    """A folder's tokenizer: by its class, or from `tokenizer.json` alone where a class is wrong.

    transformers 5 keeps all of a tokenizer in that file, and the classes of version 4 would put
    their own defaults over it, such as for a leading BOS. Those of version 5 keep only its
    vocabulary, so a byte-level tokenizer that is declared as SentencePiece loses every space.
    """
    saved = read_json(folder / "tokenizer_config.json")
    options = {"config": config, "trust_remote_code": trust_remote_code}
    if not (_IS_OLD and saved.get("backend") == "tokenizers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        own_code = trust_remote_code and "auto_map" in saved
        if own_code or _agrees_with_file(tokenizer, folder / "tokenizer.json"):
            return tokenizer
    elif isinstance(markers := saved.get("extra_special_tokens"), list):
        options |= {"extra_special_tokens": {}, "additional_special_tokens": markers}
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder, **options)


def _agrees_with_file(tokenizer: Any, path: Path) -> bool:
    """Whether both are byte-level, or neither is."""
    if not (path.exists() and (core := getattr(tokenizer, "backend_tokenizer", None))):
        return True
    with path.open("rb") as file:
        saved = next(ijson.items(file, "decoder"), None)  # it comes before the vocabulary
    return not saved or ("ByteLevel" in str(saved)) == ("ByteLevel" in str(core.decoder))
