"""Reads the settings, also by the names that TGI, SageMaker and Inference Endpoints give them."""

import ipaddress
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .errors import StartupError
from .service.parameters import describe
from .settings import Settings
from .telemetry.logs import configure_logging

logger = logging.getLogger(__name__)

ALIASES = {
    "hf_model_id": "model_id",
    "hf_model_dir": "model_id",
    "hf_model_revision": "revision",
    "hf_revision": "revision",
    "hf_model_quantize": "quantize",
    "hf_model_trust_remote_code": "trust_remote_code",
    "hf_trust_remote_code": "trust_remote_code",
    "max_input_length": "max_input_tokens",
    "sagemaker_bind_to_port": "port",
}
# huggingface_hub reads these from the environment when it is imported.
HUB_VARIABLES = {
    "huggingface_hub_cache": "HF_HUB_CACHE",
    "hf_api_token": "HF_TOKEN",
    "hf_hub_token": "HF_TOKEN",
}
IGNORED = (
    *("num_shard", "sharded", "sm_num_gpus", "shard_uds_path", "master_addr", "master_port"),
    *("cuda_graphs", "cuda_memory_fraction", "disable_custom_kernels", "validation_workers"),
    *("max_waiting_tokens", "waiting_served_ratio", "weights_cache_override", "usage_stats"),
    *("enable_prefill_logprobs", "disable_grammar_support", "watermark_gamma", "watermark_delta"),
    *("prometheus_port", "hf_task"),
)
REFUSED = {
    "rope_scaling": "put it in the checkpoint's config.json",
    "rope_factor": "put it in the checkpoint's config.json",
    "lora_adapters": "merge the adapter into the checkpoint",
    "kv_cache_dtype": "the cache is always 16 bits wide or more",
    "tokenizer_config_path": "put that file in the checkpoint's folder",
}
FOREIGN_NAMES = (*ALIASES, *HUB_VARIABLES, *IGNORED, *REFUSED)
MOUNTED_MODELS = (Path("/opt/ml/model"), Path("/repository"))


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    """Flags win over variables, and our own names over foreign ones. Also sets up logging."""
    flags = flags or {}
    variables = {name.lower(): value for name, value in os.environ.items() if value}
    given = {**variables, **flags}
    values = _own_names(variables) | _own_names(flags)
    # Docker, Kubernetes and some shells set HOSTNAME to the machine's name.
    if "hostname" not in flags and not _is_address(values.get("hostname", "")):
        values["hostname"] = given.get("default_hostname", "127.0.0.1")
    if "sagemaker_bind_to_port" in variables and "port" not in flags:
        values["port"] = variables["sagemaker_bind_to_port"]  # the image's PORT is only a default
    mounted = [path for path in MOUNTED_MODELS if os.path.exists(path / "config.json")]  # noqa: PTH110
    if mounted and "model_id" not in values:
        values["model_id"] = str(mounted[0])
    settings = _validated(values)
    configure_logging(settings.log_level, settings.json_output)
    if settings.json_output:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    _heed_foreign_names(given)
    return settings


def _own_names(given: Mapping[str, Any]) -> dict[str, Any]:
    if "max_input_length" in given and "max_input_tokens" in given:
        raise StartupError("MAX_INPUT_LENGTH is the old name of MAX_INPUT_TOKENS; set only one")
    aliased = {name: given[alias] for alias, name in ALIASES.items() if alias in given}
    return aliased | {name: given[name] for name in Settings.model_fields if name in given}


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        problems = [{**each, "loc": [str(each["loc"][0]).upper()]} for each in error.errors()]
        raise StartupError(describe(problems, secrets=("API_KEY", "DATABASE_URL"))) from None


def _heed_foreign_names(given: Mapping[str, Any]) -> None:
    for name, advice in REFUSED.items():
        if name in given:
            raise StartupError(
                f"{name.upper()} would change outputs and is not supported; {advice}"
            )
    if ignored := [name.upper() for name in IGNORED if name in given]:
        logger.info("Ignoring settings for another server's engine: %s", ", ".join(ignored))
    for name, variable in HUB_VARIABLES.items():
        if name in given:
            os.environ.setdefault(variable, given[name])
