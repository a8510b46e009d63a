"""A model's files from the hub, or from its cache: those that transformers would take, no more."""

import glob
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from ..errors import StartupError
from .sources.gguf import choose_parts, parts_beside
from .sources.safetensors import has_weights, shards_of, weight_names

MEMORY_FILES = ("memory_buffer.pt", "surprise_state.pt")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SMALL = ("*.json", "*.txt", "*.model", "*.model.v?", "*.spm", "*.jinja", "*.tiktoken", "*.codes")
_TEMPLATES = "additional_chat_templates/*.jinja"


class _PatientBar(tqdm):
    """A download's progress bar, which shows nothing for a model that is already here."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]


def fetch(name: str, revision: str | None, with_code: bool) -> Path:
    """The model's folder in the cache. If the hub cannot be had, a copy already there will do."""
    return _fetch(lambda: _download(name, revision, with_code), _is_usable, name, revision)


def fetch_adapter(name: str, revision: str | None) -> Path:
    """As `fetch`, for an entry of LORA_ADAPTERS."""

    def download() -> Path:
        return _download_adapter(name, _take(name, revision, ADAPTER_CONFIG))

    return _fetch(download, _is_usable, name, revision, "LORA_ADAPTERS")


def fetch_encoder(name: str, setting: str) -> Path:
    """As `fetch`, for the sentence encoder or cross-encoder that `setting` names."""

    def download() -> Path:
        return _take(name, _download(name, None, with_code=False).name, "*Pooling/config.json")

    return _fetch(download, _is_usable, name, None, setting)


def fetch_whole(name: str, revision: str | None, needed: str) -> Path:
    """All of a repository's files, if it has the `needed` one. Its own code may read any."""

    def download() -> Path:
        folder = _take(name, revision, needed)
        return _take(name, folder.name, "*") if (folder / needed).exists() else folder

    return _fetch(download, lambda folder: (folder / needed).exists(), name, revision)


def fetch_gguf(name: str, revision: str | None, wanted: str) -> list[Path]:
    """The parts of the one GGUF file whose name ends in `wanted`. No other is downloaded."""
    try:
        parts = choose_parts(list_repo_files(name, revision=revision), wanted, name)
        if not parts:
            return []
        folder = _take(name, revision, *map(glob.escape, parts))
    except StartupError:
        raise
    except Exception as error:  # the hub's library lists no files offline, so look in the cache
        try:
            folder = _snapshot(name, revision)
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
            parts = choose_parts(names, wanted, name)
        except (OSError, ValueError, StartupError):
            raise _explained(error, name, revision) from error
    return parts_beside(folder / parts[0]) if parts else []


def cached_model(name: str, revision: str | None) -> Path | None:
    """The folder of a model that is on this machine. Nothing is downloaded."""
    with suppress(OSError, ValueError):
        folder = Path(name) if has_weights(Path(name)) else _snapshot(name, revision)
        return folder if has_weights(folder) else None
    return None


def _fetch(
    download: Callable[[], Path],
    is_usable: Callable[[Path], bool],
    name: str,
    revision: str | None,
    setting: str = "MODEL_ID",
) -> Path:
    """Offline, the hub's library wants all files in its cache, and transformers fills in fewer."""
    try:
        return download()
    except Exception as error:
        with suppress(OSError, ValueError):
            if is_usable(folder := _snapshot(name, revision)):
                return folder
        raise _explained(error, name, revision, setting) from error


def _is_usable(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() or has_weights(folder)


def _snapshot(name: str, revision: str | None) -> Path:
    """The folder of whichever of a model's files are in the cache."""
    return Path(
        snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)
    )


def _take(name: str, revision: str | None, *patterns: str, **options: Any) -> Path:
    options |= {"revision": revision, "allow_patterns": [*patterns], "tqdm_class": _PatientBar}
    return Path(snapshot_download(name, **options))


def _download(name: str, revision: str | None, with_code: bool) -> Path:
    code = "*.py" if with_code else "handler.py"  # that one only so that the log can mention it
    # In a pattern, `*` matches a slash too.
    folder = _take(name, revision, *_SMALL, *MEMORY_FILES, code, ignore_patterns="*/*")
    _download_adapter(name, folder)
    if not (folder / "config.json").exists():
        return folder
    # Files are taken by commit, so that all are of one version.
    for weights in weight_names(folder):
        index = folder / f"{weights.removesuffix('.index.json')}.index.json"
        _take(name, folder.name, glob.escape(weights), _TEMPLATES)
        if index.exists() and not has_weights(folder):
            _take(name, folder.name, *map(glob.escape, shards_of(index)))
        if has_weights(folder):
            break
    return folder


def _download_adapter(name: str, folder: Path) -> Path:
    for weights in ADAPTER_WEIGHTS if (folder / ADAPTER_CONFIG).exists() else ():
        if (_take(name, folder.name, weights) / weights).exists():
            break
    return folder


def _explained(
    error: Exception, name: str, revision: str | None, setting: str = "MODEL_ID"
) -> StartupError:
    if isinstance(error, StartupError):
        return StartupError(str(error))
    if isinstance(error, PermissionError) and error.filename:
        return StartupError.forbidden(error)
    if isinstance(error, GatedRepoError):
        return StartupError(
            f"{name} is gated: accept its terms on huggingface.co, then set HF_TOKEN"
        )
    if isinstance(error, RevisionNotFoundError):
        return StartupError(f"{name} has no revision {revision!r}; check REVISION")
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return StartupError(
            f"{name} is neither a folder nor a model on the hub; check {setting}, "
            "and set HF_TOKEN if the model is private"
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return StartupError(
        f"cannot download {name} ({reason}); check {setting}, HF_TOKEN and the network, "
        f"or point {setting} at a folder"
    )
