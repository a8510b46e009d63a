"""What a checkpoint's sentence-transformers files say: how a text becomes a vector or a score.

This needs no torch, so that a download can ask what a model is for.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..contracts import Task
from ..errors import StartupError
from .files import read_json

KINDS = {"embed": "embedding model", "rerank": "reranker"}
SETTINGS: dict[Task, str] = {"embed": "EMBEDDING_MODEL_ID", "rerank": "RERANK_MODEL_ID"}

_OWN_PACKAGE = "sentence_transformers."
_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")
# Text encoders that have no sentence-transformers files are known by a bare model's name.
_BARE_ENCODERS = (
    *("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert"),
    *("deberta", "deberta-v2", "electra"),
)
# Of the Transformer module's keys, those that are obeyed or that change no result.
_KNOWN_KEYS = (
    *("max_seq_length", "do_lower_case", "query_length", "document_length", "transformer_task"),
    *("modality_config", "module_output_name", "processing_kwargs", "unpad_inputs", "backend"),
)


@dataclass(frozen=True, slots=True)
class Module:
    """One of the steps that follow the transformer."""

    kind: str  # its class in sentence-transformers
    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")


@dataclass(frozen=True, slots=True)
class Recipe:
    """All that is done to a text before and after the transformer."""

    modules: Sequence[Module]
    length: int | None  # the most tokens in a text
    length_by_use: Mapping[str, int | None]  # of a "query" and of a "document"
    lower_case: bool
    prompts: Mapping[str, str]
    default_prompt: str
    template_options: Mapping[str, Any] | None  # None unless texts go through the chat template
    dimensions: int | None  # to which vectors are cut


def task_of(folder: Path) -> Task:
    """What the model in a folder is for."""
    config, kinds = read_json(folder / "config.json"), [kind for kind, _ in listed_modules(folder)]
    architecture = str((config.get("architectures") or [""])[0])
    kind = read_json(folder / "config_sentence_transformers.json").get("model_type")
    if any(each.endswith(".Pooling") for each in kinds) and kind != "CrossEncoder":
        return "embed"
    if kind == "CrossEncoder" or architecture.endswith("ForSequenceClassification"):
        return "rerank"
    bare = config.get("model_type") in _BARE_ENCODERS and not config.get("is_decoder")
    headless = not architecture or architecture.endswith(("Model", "MaskedLM", "PreTraining"))
    return "embed" if kinds or (bare and headless) else "generate"


def read_recipe(folder: Path, name: str) -> Recipe:
    """A folder's recipe, or a `StartupError` that names the part of it that is not implemented."""

    def refuse(what: str) -> StartupError:
        return StartupError(f"{name} has {what}, which tokenmill does not implement")

    modules = []
    for place, (full_name, path) in enumerate(listed_modules(folder)):
        kind, wanted = full_name.rpartition(".")[2], _MODULES if place else ("Transformer",)
        if not full_name.startswith(_OWN_PACKAGE) or kind not in wanted:
            raise refuse(f"the module {full_name}")
        modules += [Module(kind, folder / path)] if place else []
    own = read_json(next(iter(sorted(folder.glob("sentence_*_config.json"))), folder / "absent"))
    processing = own.get("processing_kwargs") or {}
    unknown = [key for key in own if own[key] and key not in _KNOWN_KEYS]
    if unknown := unknown + [key for key in processing if key != "chat_template"]:
        raise refuse(f"the sentence-transformers setting `{unknown[0]}`")
    whole = read_json(folder / "config_sentence_transformers.json")
    prompts = {key: text or "" for key, text in (whole.get("prompts") or {}).items()}
    templated = "message" in (own.get("modality_config") or {})
    return Recipe(
        modules,
        own.get("max_seq_length"),
        {use: own.get(f"{use}_length") for use in ("query", "document")},
        bool(own.get("do_lower_case")),
        prompts,
        prompts.get(whole.get("default_prompt_name"), ""),
        processing.get("chat_template", {}) if templated else None,
        whole.get("truncate_dim"),
    )


def listed_modules(folder: Path) -> list[tuple[str, str]]:
    """Each module's class and subfolder."""
    if not (path := folder / "modules.json").exists():
        return []
    try:
        listed = [(str(each["type"]), str(each["path"])) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error!r}") from error
    if any(each.startswith("/") or ".." in PurePosixPath(each).parts for _, each in listed):
        raise StartupError(f"{path} names a module outside its folder")
    return listed
