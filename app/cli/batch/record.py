"""The record beside the output of what its rows were made with, so that no run mixes two ways."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import DatasetError
from ...service.parameters import Parameters
from ...settings import Settings
from ..files import replaced
from .rows import BatchJob

# Of the defaults that a run's rows are made under. A record without one is of version 1.
VERSION = 2
EARLIER_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}  # for OpenAI's requests

_SETTINGS = {
    *("model_id", "revision", "backend", "trust_remote_code", "quantize", "dtype", "neuron_amp"),
    *("lora_adapters", "generation_defaults", "special_tokens_in_messages", "postprocess"),
    *("max_input_tokens", "max_total_tokens", "max_batch_total_tokens"),
    *("auto_truncate", "max_text_tokens", "max_picture_tokens"),
    *(name for name in Settings.model_fields if name.startswith("memory_")),
}
_OPTIONS = ("column", "template", "picture_column", "raw", "ignore_row_parameters")


def record_path(job: BatchJob) -> Path:
    return job.target.with_name(f"{job.target.name}.run.json")


def recipe(settings: Settings, job: BatchJob, parameters: Parameters) -> dict[str, Any]:
    """All that decides a row's result, by the flag that gives it."""
    values = settings.model_dump(mode="json", include=_SETTINGS)
    for name in ("model_id", "embedding_model_id"):
        if given := getattr(settings, name):
            values[name] = str(Path(given).resolve()) if Path(given).exists() else given
    values["parameters"] = parameters.model_dump(mode="json", exclude_none=True)
    for option in _OPTIONS:
        values[option] = getattr(job, option)
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    return {"version": 1 if job.earlier else VERSION} | flags


def read_record(job: BatchJob) -> dict[str, Any] | None:
    """What OUT was begun with: {} if it has no record, and None if it has no rows."""
    try:
        with job.target.open("rb") as file:
            if not file.readline().endswith(b"\n"):
                return None
    except OSError:
        return None
    try:
        return dict(json.loads(record_path(job).read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        if job.resume_anyway:
            return {}
        raise DatasetError(
            f"{record_path(job)} cannot be read ({error}); give --resume-anyway to keep the rows "
            f"of {job.target} without it"
        ) from error


def as_begun(job: BatchJob, record: dict[str, Any] | None) -> BatchJob:
    """The job under the version that began its output. The first release kept no record."""
    if record is None or (job.resume_anyway and not record):
        return job
    return replace(job, earlier=record.get("version", 1) == 1)


def earlier_defaults(settings: Settings) -> dict[str, Any]:
    """GENERATION_DEFAULTS, over the defaults of version 1 that have since changed."""
    changed = {"split": "none"} | ({"update_rule": "ema"} if settings.backend == "memory" else {})
    return changed | settings.generation_defaults


def check_unchanged(job: BatchJob, record: dict[str, Any] | None, now: dict[str, Any]) -> None:
    """Refuse to mix two recipes in one file."""
    # A record without this flag is from a release that showed no pictures.
    before = {"--picture-column": None} | record if record else {}
    changes = [
        f"{flag} was {json.dumps(old, ensure_ascii=False)}, and is now "
        f"{json.dumps(now[flag], ensure_ascii=False)}"
        for flag, old in before.items()
        if now.get(flag, old) != old
    ]
    if changes and not job.resume_anyway:
        raise DatasetError(
            f"{job.target} was started with other settings: {'; '.join(changes)}. Choose another "
            "output file, or give --resume-anyway to keep its rows"
        )


def keep_record(job: BatchJob, now: dict[str, Any]) -> None:
    with replaced(record_path(job)) as path:
        path.write_text(json.dumps(now, indent=2) + "\n")
