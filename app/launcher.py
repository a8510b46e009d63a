"""A server process's settings: its flags, its environment and its mounted model."""

import glob
import ipaddress
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import StartupError
from .settings import Settings, other_names, read_settings
from .telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

# huggingface_hub reads these from the environment when it is imported.
HUB_VARIABLES = {
    "huggingface_hub_cache": "HF_HUB_CACHE",
    "hf_api_token": "HF_TOKEN",
    "hf_hub_token": "HF_TOKEN",
}
IGNORED_SWITCHES = ("disable_custom_kernels", "enable_prefill_logprobs", "disable_grammar_support")
IGNORED = (
    *("num_shard", "sharded", "sm_num_gpus", "shard_uds_path", "master_addr", "master_port"),
    *("cuda_graphs", "cuda_memory_fraction", *IGNORED_SWITCHES, "validation_workers"),
    *("max_waiting_tokens", "waiting_served_ratio", "weights_cache_override", "usage_stats"),
    *("watermark_gamma", "watermark_delta", "prometheus_port", "hf_task"),
)
REFUSED = {
    "rope_scaling": "put it in the checkpoint's config.json",
    "rope_factor": "put it in the checkpoint's config.json",
    "kv_cache_dtype": "the device and QUANTIZE choose the format of the cache",
    "tokenizer_config_path": "put that file in the checkpoint's folder",
}
_ALIASES = [alias for setting in Settings.model_fields for alias in other_names(setting)]
FOREIGN_NAMES = (*_ALIASES, *HUB_VARIABLES, *IGNORED, *REFUSED)
MOUNTED_MODELS = (Path("/opt/ml/model"), Path("/repository"))


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    """Read the settings, with flags winning over variables. Also sets up logging."""
    flags = dict(flags or {})
    variables = {name.lower(): value for name, value in os.environ.items() if value}
    if any({"max_input_length", "max_input_tokens"} <= set(each) for each in (flags, variables)):
        raise StartupError("MAX_INPUT_LENGTH is the old name of MAX_INPUT_TOKENS; set only one")
    known = (*Settings.model_fields, *_ALIASES)
    settings = read_settings(Settings, {name: flags[name] for name in known if name in flags})
    # Docker, Kubernetes and some shells set HOSTNAME to the machine's name.
    if "hostname" not in flags and not _is_address(variables.get("hostname", "")):
        settings = settings.model_copy(update={"hostname": settings.default_hostname})
    if not settings.model_id and (mounted := mounted_model(MOUNTED_MODELS)):
        settings = settings.model_copy(update={"model_id": str(mounted)})
    configure_logging(settings.log_level, settings.json_output)
    if settings.json_output:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _heed_foreign_names(variables | flags)
    for name, variable in HUB_VARIABLES.items():
        if value := flags.get(name) or os.environ.get(variable) or variables.get(name):
            os.environ[variable] = str(value)
    return settings


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _heed_foreign_names(given: Mapping[str, Any]) -> None:
    for name, advice in REFUSED.items():
        if name in given:
            raise StartupError(
                f"{name.upper()} would change outputs and is not supported; {advice}"
            )
    if ignored := [name.upper() for name in IGNORED if name in given]:
        logger.info("Ignoring settings for another server's engine: %s", ", ".join(ignored))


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
