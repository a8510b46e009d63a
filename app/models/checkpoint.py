"""A checkpoint: a model's folder, with its configs and its tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..errors import StartupError
from .hub import fetch


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's folder, with its configs read."""

    name: str
    folder: Path
    config: Any  # a transformers config
    generation: dict[str, Any]  # generation_config.json, or config.json where there is none
    trust_remote_code: bool = False

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def load_tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=self.trust_remote_code
            )
        except Exception as error:
            raise StartupError(f"cannot read the tokenizer of {self.name}: {error}") from error
        # Without its files, transformers 5 quietly builds a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise StartupError(f"{self.name} has no tokenizer files; add its tokenizer.json")
        return tokenizer


def open_checkpoint(
    name: str, revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = fetch(name, revision, trust_remote_code)
    if not (folder / "config.json").exists():
        raise StartupError(f"{name} has no config.json; MODEL_ID must be a transformers checkpoint")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        generation = json.loads((folder / "config.json").read_bytes())
        if (separate := folder / "generation_config.json").exists():
            token_ids = {key: generation[key] for key in generation if key.endswith("_token_id")}
            generation = token_ids | json.loads(separate.read_bytes())
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError(
                f"{name} brings its own code; read it, then set TRUST_REMOTE_CODE=true"
            ) from error
        raise StartupError(f"cannot read the config of {name}: {error}") from error
    return Checkpoint(name, folder, config, generation, trust_remote_code)
