"""The record, beside the output file, of what its rows were made with."""

import json
from pathlib import Path
from typing import Any

from ..errors import DatasetError
from ..service.parameters import Parameters
from ..settings import Settings
from .job import BatchJob

_SETTINGS = {"model_id", "revision", "backend", "quantize", "dtype", "lora_adapters"}
_SETTINGS |= {"generation_defaults", "postprocess"}


def record_path(job: BatchJob) -> Path:
    return job.target.with_name(f"{job.target.name}.run.json")


def recipe(settings: Settings, job: BatchJob, parameters: Parameters) -> dict[str, Any]:
    """All that decides a row's result, by the flag that gives it."""
    values = settings.model_dump(mode="json", include=_SETTINGS)
    if settings.model_id and (folder := Path(settings.model_id)).exists():
        values["model_id"] = str(folder.resolve())
    values["parameters"] = parameters.model_dump(mode="json", exclude_none=True)
    for option in ("column", "template", "ignore_row_parameters"):
        values[option] = getattr(job, option)
    return {f"--{name.replace('_', '-')}": value for name, value in values.items()}


def check_unchanged(job: BatchJob, now: dict[str, Any]) -> bool:
    """Refuse to mix two recipes in one file. Returns False if the first has no record."""
    try:
        before = dict(json.loads(record_path(job).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False
    changes = [
        f"{flag} was {json.dumps(old, ensure_ascii=False)}, and is now "
        f"{json.dumps(now[flag], ensure_ascii=False)}"
        for flag, old in before.items()
        if now.get(flag, old) != old
    ]
    if changes and not job.resume_anyway:
        raise DatasetError(
            f"{job.target} was begun otherwise: {'; '.join(changes)}. Choose another output file, "
            "or give --resume-anyway to keep its rows"
        )
    return True


def keep_record(job: BatchJob, now: dict[str, Any]) -> None:
    record_path(job).write_text(json.dumps(now, indent=2) + "\n")
