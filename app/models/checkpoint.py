"""Finds a model's files, on the hub or in a folder, and reads its configs and tokenizer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer

from ..errors import StartupError

MEMORY_FILES = ("memory_buffer.pt", "surprise_state.pt")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", *MEMORY_FILES)
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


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
        folder = _download(name, revision, trust_remote_code)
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


class _PatientBar(tqdm):
    """A download's progress bar, which shows nothing for a model that is already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]


def _download(name: str, revision: str | None, with_code: bool) -> Path:
    small = [*_SMALL_FILES, *(["*.py"] if with_code else [])]
    try:
        for weights in WEIGHT_PATTERNS:
            folder = Path(
                snapshot_download(
                    name,
                    revision=revision,
                    allow_patterns=[*small, weights],
                    ignore_patterns="*/*",
                    tqdm_class=_PatientBar,
                )
            )
            if any(folder.glob(weights)):
                break
    except GatedRepoError as error:
        raise StartupError(
            f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        ) from error
    except RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}; check REVISION") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise StartupError(
            f"{name} is neither a folder nor a model on the hub; check MODEL_ID, "
            "and set HF_TOKEN if the model is private"
        ) from error
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise StartupError(
            f"cannot download {name} ({reason}); check MODEL_ID, HF_TOKEN and the network, "
            "or point MODEL_ID at a folder"
        ) from error
    return folder
