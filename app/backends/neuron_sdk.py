"""Checks the settings against what transformers-neuronx can do, then compiles or reloads graphs."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

from ..errors import StartupError
from ..models.loader import head_size, require_model_type
from ..models.rotary import rope_scaling

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

logger = logging.getLogger(__name__)

DEVICES = Path("/dev")
TRANSFORMERS = metadata.version("transformers")
DEFAULT_SLOTS = 4
CORE_BYTES = 16 << 30
_CLASSES = {"mistral": "MistralForSampling", "llama": "LlamaForSampling"}
_SCALINGS = {"mistral": ("default",), "llama": ("default", "llama3")}
_TP_DEGREES = (1, 2, 4, 8, 24)
_TOOLS = ("transformers-neuronx", "torch-neuronx", "neuronx-cc")


@dataclass(frozen=True, slots=True)
class Plan:
    """Every setting that shapes the compiled graphs."""

    positions: int
    buckets: list[int]
    slots: int
    tp_degree: int
    amp: str
    gqa: str
    quantized: bool


def require_sdk() -> None:
    try:
        from transformers_neuronx import MistralForSampling  # noqa: F401
    except ImportError as error:
        raise StartupError(
            f"the Neuron SDK is missing ({error}); use the `neuron` image, or: pip install "
            "'.[neuron]' --extra-index-url https://pip.repos.neuron.amazonaws.com"
        ) from error
    if int(TRANSFORMERS.partition(".")[0]) >= 5:
        raise StartupError(
            "with transformers 5, the Neuron SDK silently uses a wrong rope_theta; "
            "run: pip install 'transformers==4.48.*'"
        )
    if not any(DEVICES.glob("neuron[0-9]*")):
        raise StartupError(
            "there is no /dev/neuron0; use an inf2 host with the Neuron driver, "
            "and start the container with --device=/dev/neuron0"
        )


def check_model(config: Any) -> None:
    """Refuse the configs that the SDK would run with wrong answers."""
    require_model_type(config, tuple(_CLASSES))
    for wrong, what in (
        (head_size(config) * config.num_attention_heads != config.hidden_size, "head_dim"),
        (rope_scaling(config) not in _SCALINGS[config.model_type], "RoPE scaling"),
        (getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False), "biases"),
        (getattr(config, "quantization_config", None), "quantization_config"),
    ):
        if wrong:
            raise StartupError(f"the Neuron SDK does not implement this model's {what}")


def plan(checkpoint: Checkpoint, settings: Settings, positions: int) -> Plan:
    powers = [2**power for power in range(7, (positions - 1).bit_length())]
    chosen = Plan(
        positions,
        sorted(set(settings.neuron_buckets)) or [*powers, positions],
        settings.max_batch_size or DEFAULT_SLOTS,
        settings.neuron_tp_degree,
        settings.neuron_amp,
        settings.neuron_gqa,
        settings.quantize != "none",
    )
    config, cores, longest = checkpoint.config, chosen.tp_degree, chosen.buckets[-1]
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    width = 4 if chosen.amp == "f32" else 2
    cache = 2 * config.num_hidden_layers * kv_heads * head_size(config) * positions * chosen.slots
    needed = checkpoint.open_weights().count * (1 if chosen.quantized else width) + cache * width
    for wrong, message in (
        (longest > positions, f"NEURON_BUCKETS has {longest}, but there are {positions} positions"),
        (
            (settings.max_input_tokens or 0) > longest,
            f"MAX_INPUT_TOKENS is above the largest of NEURON_BUCKETS, {longest}",
        ),
        (
            cores not in _TP_DEGREES or heads % cores,
            f"NEURON_TP_DEGREE must be one of {_TP_DEGREES} and divide {heads} heads, got {cores}",
        ),
        (
            chosen.gqa == "shard-over-heads" and kv_heads % cores,
            f"NEURON_TP_DEGREE {cores} does not divide {kv_heads} KV heads; "
            "change it, or set NEURON_GQA=replicated-heads",
        ),
        (
            chosen.gqa == "shard-over-batch" and chosen.slots % cores,
            f"with NEURON_GQA=shard-over-batch, MAX_BATCH_SIZE must be a multiple of {cores}",
        ),
        (
            needed > cores * CORE_BYTES,
            f"weights and cache need {needed / 2**30:.0f} GiB, and a core has 16; "
            "raise NEURON_TP_DEGREE, or lower MAX_BATCH_SIZE or MAX_TOTAL_TOKENS",
        ),
        (settings.device != "auto", "DEVICE does not apply to Neuron; set NEURON_RT_VISIBLE_CORES"),
        (settings.dtype != "auto", "DTYPE does not apply to Neuron; set NEURON_AMP"),
        (settings.speculate, "SPECULATE is not supported by the neuron backend"),
        (
            settings.prefix_cache_tokens,
            "PREFIX_CACHE_TOKENS is not supported by the neuron backend",
        ),
        (settings.max_batch_total_tokens, "on Neuron, MAX_BATCH_SIZE sizes the KV cache instead"),
    ):
        if wrong:
            raise StartupError(message)
    return chosen


def load(checkpoint: Checkpoint, settings: Settings, chosen: Plan) -> Any:
    root = settings.neuron_cache_dir or user_cache_path("tokenmill") / "neuron"
    saved = root / _key(checkpoint, chosen)
    if saved.is_dir():
        logger.info("Loading compiled graphs from %s", saved)
        model = _uncompiled(checkpoint, chosen)
        model.load(str(saved))
        try:
            model.to_neuron()
            return model
        except FileNotFoundError:  # the SDK does not fall back to compiling
            logger.warning("The saved graphs are incomplete")
            shutil.rmtree(saved, ignore_errors=True)
    logger.info("Compiling for Neuron, which can take half an hour: %s", chosen)
    model = _uncompiled(checkpoint, chosen)
    model.to_neuron()
    try:  # a rename, so that no replica sees half of them
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            model.save(str(fresh := Path(scratch, "graphs")))
            fresh.rename(saved)
    except OSError as error:
        logger.warning("The graphs were not saved in %s (%s); see NEURON_CACHE_DIR", root, error)
    return model


def _uncompiled(checkpoint: Checkpoint, chosen: Plan) -> Any:
    import transformers_neuronx as sdk

    quantization = sdk.QuantizationConfig(quant_dtype="s8", dequant_dtype=chosen.amp)
    return getattr(sdk, _CLASSES[checkpoint.config.model_type]).from_pretrained(
        str(checkpoint.folder),
        n_positions=chosen.positions,
        batch_size=chosen.slots,
        amp=chosen.amp,
        tp_degree=chosen.tp_degree,
        context_length_estimate=list(chosen.buckets),
        neuron_config=sdk.NeuronConfig(  # loading changes it, so each model gets its own
            quant=quantization if chosen.quantized else None,
            continuous_batching=sdk.ContinuousBatchingConfig(
                batch_size_for_shared_caches=chosen.slots
            ),
            group_query_attention=sdk.GQA(chosen.gqa),
        ),
    )


def _key(checkpoint: Checkpoint, chosen: Plan) -> str:
    """The name of the saved graphs. They hold no weights, so only the config counts."""
    versions = {tool: [d.version for d in metadata.distributions(name=tool)] for tool in _TOOLS}
    config = (checkpoint.folder / "config.json").read_text()
    parts = [config, asdict(chosen), versions, os.environ.get("NEURON_CC_FLAGS")]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
