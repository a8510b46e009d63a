"""The model that a platform, such as SageMaker, mounts into a container."""

import glob
from collections.abc import Iterable
from pathlib import Path

from .errors import StartupError


def mounted_model(folders: Iterable[Path]) -> Path | None:
    """The model in a platform's folder. One that holds anything else must not pass unnoticed."""
    for folder in folders:
        try:
            names = sorted(x.name for x in folder.iterdir() if not _is_clutter(x.name))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError as error:
            raise StartupError.forbidden(error) from error
        if _model_files(folder):
            return folder
        if nested := _model_files(folder, "*/") or _model_files(folder, "*/*/"):
            raise StartupError(
                f"the model in {folder} is a folder down; pack its files at the top, "
                f"or set MODEL_ID={(folder / min(nested)).parent}"
            )
        if names:
            raise StartupError(
                f"{folder} has {', '.join(names[:3])}, but no config.json; "
                "mount a model's own files there, or set MODEL_ID"
            )
    return None


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "lost+found"


def _model_files(folder: Path, below: str = "") -> list[str]:
    patterns = ("config.json", "adapter_config.json", "*.gguf", "handler.py")
    return [x for each in patterns for x in glob.glob(below + each, root_dir=folder)]  # noqa: PTH207  # it never raises
