"""The way into transformers-neuronx: what it needs of the host, and how its model is made."""

from __future__ import annotations

import os
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import StartupError
from ...models.checkpoint import old_rope_fields

if TYPE_CHECKING:
    from ...models.checkpoint import Checkpoint
    from .plan import Plan

DEVICES = Path("/dev")
TRANSFORMERS = metadata.version("transformers")
_CLASSES = {"mistral": "MistralForSampling", "llama": "LlamaForSampling"}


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


def devices() -> list[Path]:
    return sorted(DEVICES.glob("neuron[0-9]*"))


def require_device() -> None:
    """Pass if any chip can be opened, since a container may see more than it was given."""
    problem = (
        "there is no /dev/neuron0; use an inf2 host with the Neuron driver, "
        "and start the container with --device=/dev/neuron0"
    )
    for device in reversed(devices()):
        try:
            return os.close(os.open(device, os.O_RDWR))
        except OSError as error:
            problem = (
                f"user {os.getuid()} cannot open {device} ({error.strerror}); start the container "
                f"with --device={device} and --group-add {device.stat().st_gid}"
            )
    raise StartupError(problem)


def uncompiled(checkpoint: Checkpoint, plan: Plan, compile_workers: int | None = None) -> Any:
    import transformers_neuronx as sdk

    quantization = sdk.QuantizationConfig(quant_dtype="s8", dequant_dtype=plan.amp)
    model = getattr(sdk, _CLASSES[checkpoint.config.model_type]).from_pretrained(
        str(checkpoint.folder),
        n_positions=plan.positions,
        batch_size=plan.slots,
        amp=plan.amp,
        tp_degree=plan.tp_degree,
        context_length_estimate=list(plan.buckets),
        neuron_config=sdk.NeuronConfig(  # loading changes it, so each model gets its own
            quant=quantization if plan.quantized else None,
            continuous_batching=sdk.ContinuousBatchingConfig(
                batch_size_for_shared_caches=plan.slots
            ),
            group_query_attention=sdk.GQA(plan.gqa),
            compilation_worker_count=compile_workers,
        ),
    )
    # The SDK reads config.json by itself, and takes a theta of 10,000 for one of transformers 5.
    for name, value in old_rope_fields(checkpoint.config).items():
        setattr(model.config, name, value)
    return model
