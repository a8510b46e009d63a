"""A checkpoint: whatever MODEL_ID names, as a config, a tokenizer and a source of weights."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ijson
import transformers

from ..errors import StartupError, UnsupportedModelError
from .adapters import is_merged, read_adapter, read_adapter_config
from .files import has_weights, read_json, weight_files
from .hub import ADAPTER_CONFIG, Files, Remote, cached_model, locate
from .sources import Weights
from .sources.methods import reader_for
from .sources.safetensors import read_files

if TYPE_CHECKING:
    from .sources.gguf import GgufFile

logger = logging.getLogger(__name__)

# Where quantizers kept their settings before config.json had a place for them.
_QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

SERVED = "tokenmill serves language models, text embedding models and rerankers"

_IS_OLD = transformers.__version__.startswith("4.")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's folder, with its configs read."""

    name: str
    folder: Path
    config: Any  # a transformers config
    generation: dict[str, Any]  # generation_config.json, or config.json where there is none
    trust_remote_code: bool = False
    adapter: Path | None = None  # the folder of a LoRA adapter that belongs to the model
    gguf_file: GgufFile | None = None  # in the folder, in place of transformers' files

    @property
    def commit(self) -> str | None:
        folder = self.adapter or self.folder
        return folder.name if folder.parent.name == "snapshots" else None

    def open_weights(self) -> Weights:
        if self.gguf_file:
            from .sources.gguf import GgufWeights

            return GgufWeights(self.gguf_file, self.config)
        return reader_for(self.config)(read_files(weight_files(self.folder)))

    def load_tokenizer(self) -> Any:
        """The adapter's, if it was saved with one, since that may have another chat template."""
        own = self.adapter if self.adapter and any(self.adapter.glob("tokenizer.*")) else None
        try:
            if self.gguf_file and not own:
                from .sources.gguf import tokenizer_of

                return tokenizer_of(self.gguf_file)
            tokenizer = read_tokenizer(own or self.folder, self.config, self.trust_remote_code)
            if not tokenizer.chat_template:  # a vision model may keep it for its processor
                processors = read_json(self.folder / "chat_template.json")
                tokenizer.chat_template = processors.get("chat_template")
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"cannot read the tokenizer of {self.name}: {error}") from error
        # Without its files, transformers 5 quietly builds a tokenizer of special tokens alone.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise StartupError(f"{self.name} has no tokenizer files; add its tokenizer.json")
        return tokenizer


@dataclass(frozen=True, slots=True)
class Preview:
    """What is known of a model before its weights are downloaded."""

    name: str
    checkpoint: Checkpoint | None  # without weights. None for a GGUF file that is still on the hub
    weights: int = 0  # at least so many are yet to come; quantized ones count by the byte

    @property
    def is_gguf(self) -> bool:
        return not self.checkpoint or bool(self.checkpoint.gguf_file)

    @property
    def quantization(self) -> dict[str, Any]:
        config = self.checkpoint and self.checkpoint.config
        return getattr(config, "quantization_config", None) or {}


Check = Callable[[Preview], None]  # raises a `StartupError` to refuse the model


def open_checkpoint(
    name: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    found: Files | Remote | None = None,  # by `locate`, if the caller has begun with that
    check: Check = lambda _: None,
) -> Checkpoint:
    """`check` runs once, wherever the model lies, and before any of its weights is downloaded."""
    try:
        found = locate(name, revision, trust_remote_code) if found is None else found
        return _with_adapter(name, found, trust_remote_code, check)
    except PermissionError as error:
        raise StartupError.forbidden(error) from error


def _with_adapter(
    name: str, found: Files | Remote, trust_remote_code: bool, check: Check
) -> Checkpoint:
    if not isinstance(found, Path) or has_weights(found) or not (found / ADAPTER_CONFIG).exists():
        opened = _checked(name, found, trust_remote_code, check)
        has_adapter = not opened.gguf_file and (opened.folder / ADAPTER_CONFIG).exists()
        if has_adapter and not _contains_its_adapter(opened):
            return replace(opened, adapter=opened.folder)
        return opened
    config = read_adapter_config(found)
    if not (base := config.get("base_model_name_or_path")):
        raise StartupError(f"{found / ADAPTER_CONFIG} has no base_model_name_or_path")

    def check_base(preview: Preview) -> None:
        adapted = preview.checkpoint and replace(preview.checkpoint, adapter=found)
        check(replace(preview, checkpoint=adapted))

    try:
        files = locate(base, config.get("revision"), trust_remote_code)
        opened = _checked(base, files, trust_remote_code, check_base)
    except StartupError as error:
        raise StartupError(
            f"the adapter {name} is for the model {base}, which did not open: {error}. To use "
            "another copy, name that as MODEL_ID and the adapter in LORA_ADAPTERS"
        ) from error
    generation = opened.generation | read_json(found / "generation_config.json")
    return replace(opened, name=name, generation=generation, adapter=found)


def _contains_its_adapter(checkpoint: Checkpoint) -> bool:
    """Whether the adapter in a checkpoint's folder is merged into the weights there."""
    folder, name = checkpoint.folder, checkpoint.name
    try:
        config, adapter = read_adapter_config(folder), read_adapter(name, folder)
    except StartupError as error:
        raise StartupError(
            f"{error}. If the weights in {folder} are already merged, remove its {ADAPTER_CONFIG}"
        ) from error
    source, merged = config.get("base_model_name_or_path"), None
    base = cached_model(source, config.get("revision")) if source else None
    is_own_base = base is not None and base.samefile(folder)
    with suppress(UnsupportedModelError):  # only transformers reads such weights
        weights = checkpoint.open_weights()
        if base and not is_own_base:
            with suppress(StartupError):
                merged = is_merged(adapter, weights, Weights(read_files(weight_files(base))))
        if merged is None:
            merged = is_merged(adapter, weights)
    if merged is None and not is_own_base:
        raise StartupError(
            f"{name} has both weights and an adapter, and it is unclear whether the adapter is "
            f"merged into them. If it is, remove {folder / ADAPTER_CONFIG}; if not, move the "
            "adapter's files to a folder of their own, and name that as MODEL_ID"
        )
    if merged:
        logger.info("The weights of %s already contain the adapter that lies beside them", name)
    return bool(merged)


def _checked(name: str, found: Files | Remote, trust_remote_code: bool, check: Check) -> Checkpoint:
    check(preview := preview_of(name, found, trust_remote_code))
    if isinstance(found, Remote):
        return _open(name, found.download(), trust_remote_code)
    assert preview.checkpoint
    return preview.checkpoint


def preview_of(name: str, found: Files | Remote, trust_remote_code: bool) -> Preview:
    """What is known of a model that `locate` found. This downloads nothing."""
    if not isinstance(found, Remote):
        return Preview(name, _open(name, found, trust_remote_code))
    if found.folder:
        preview = Preview(name, _open(name, found.folder, trust_remote_code), found.size)
        if preview.quantization:
            return preview
        # A config's `dtype` is often not that of the files.
        return replace(preview, weights=max(found.size // 4, min(found.count, found.size // 2)))
    from .sources.gguf import require_architecture

    if found.architecture:
        require_architecture(found.gguf_name, found.architecture)
    floats = re.search(r"fp?(16|32)", found.gguf_name, re.IGNORECASE)
    return Preview(name, None, found.size * 8 // int(floats[1] if floats else 8))


def _open(name: str, found: Files, trust_remote_code: bool) -> Checkpoint:
    if not isinstance(found, Path):
        from .sources import gguf

        file = gguf.read_gguf(found)
        config, generation = gguf.config_of(file), gguf.generation_of(file)
        return Checkpoint(name, file.path.parent, config, generation, gguf_file=file)
    if not (found / "config.json").exists():
        raise StartupError(
            f"{name} has no config.json; MODEL_ID must be a transformers checkpoint, a PEFT "
            "adapter or a GGUF file"
        )
    try:
        config = transformers.AutoConfig.from_pretrained(found, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise StartupError.untrusted(name) from error
        kind = (saved := read_json(found / "config.json")).get("model_type")
        if str(kind) not in transformers.CONFIG_MAPPING and "auto_map" not in saved:
            raise StartupError(_unknown_type(name, kind)) from error
        raise StartupError(f"cannot read the config of {name}: {error}") from error
    config.update(config_overrides(config))
    config.name_or_path = name  # by which transformers chooses some tokenizers
    generation = read_json(found / "config.json")
    if (separate := found / "generation_config.json").exists():
        token_ids = {key: generation[key] for key in generation if key.endswith("_token_id")}
        generation = token_ids | read_json(separate)
    for file_name, method in _QUANTIZATION_FILES.items():
        if (found / file_name).exists() and not getattr(config, "quantization_config", None):
            config.quantization_config = {"quant_method": method} | read_json(found / file_name)
    return Checkpoint(name, found, config, generation, trust_remote_code)


def _unknown_type(name: str, model_type: object) -> str:
    if model_type is None:
        return f"{name} is no transformers model: its config.json has no model_type. {SERVED}"
    return (
        f"{name} has the model_type {model_type!r}, which transformers {transformers.__version__} "
        f"does not know. {SERVED}; if this is a new one, upgrade transformers"
    )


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
    if config.model_type == "mistral3":  # its first tokenizer.json splits text wrongly
        options["fix_mistral_regex"] = True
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
