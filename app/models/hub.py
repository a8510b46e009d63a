"""A model's files from the hub, or from its cache: those that transformers would take, no more."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from ..errors import StartupError
from .sources.safetensors import shards_of, weight_files, weight_names

MEMORY_FILES = ("memory_buffer.pt", "surprise_state.pt")
_SMALL = ("*.json", "*.txt", "*.model", "*.model.v?", "*.spm", "*.jinja", "*.tiktoken", "*.codes")
_TEMPLATES = "additional_chat_templates/*.jinja"


class _PatientBar(tqdm):
    """A download's progress bar, which shows nothing for a model that is already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]


def fetch(name: str, revision: str | None, with_code: bool) -> Path:
    """The model's folder in the cache. If the hub cannot be had, a copy already there will do."""
    try:
        return _download(name, revision, with_code)
    except Exception as error:
        if folder := _cached(name, revision):
            return folder
        raise _explained(error, name, revision) from error


def _download(name: str, revision: str | None, with_code: bool) -> Path:
    def take(*patterns: str, **options: Any) -> Path:
        options |= {"revision": revision, "allow_patterns": [*patterns], "tqdm_class": _PatientBar}
        return Path(snapshot_download(name, **options))

    # In a pattern, `*` matches a slash too.
    folder = take(*_SMALL, *MEMORY_FILES, *(["*.py"] if with_code else []), ignore_patterns="*/*")
    if not (folder / "config.json").exists():
        return folder
    revision = folder.name  # the commit, so that all files are of one version
    for weights in weight_names(folder):
        index = folder / (weights if weights.endswith(".json") else f"{weights}.index.json")
        files = shards_of(index) if index.exists() else [weights]
        take(*files, _TEMPLATES)
        if all((folder / file).exists() for file in files):
            break
    return folder


def _cached(name: str, revision: str | None) -> Path | None:
    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        return (
            Path(config).parent
            if isinstance(config, str) and weight_files(Path(config).parent)
            else None
        )
    except (StartupError, ValueError):
        return None


def _explained(error: Exception, name: str, revision: str | None) -> StartupError:
    if isinstance(error, GatedRepoError):
        return StartupError(
            f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        )
    if isinstance(error, RevisionNotFoundError):
        return StartupError(f"{name} has no revision {revision!r}; check REVISION")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return StartupError(
            f"{name} is neither a folder nor a model on the hub; check MODEL_ID, "
            "and set HF_TOKEN if the model is private"
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return StartupError(
        f"cannot download {name} ({reason}); check MODEL_ID, HF_TOKEN and the network, "
        "or point MODEL_ID at a folder"
    )
