"""Any other causal or encoder-decoder model, run by transformers and stepped by our engine."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...contracts import Limits, Outcome, Request, Row
from ...errors import StartupError, UnsupportedModelError
from ...kernels.reference import ReferenceKernels
from ...models.files import weight_files
from ...models.hosted import host
from ...models.pretrained import AdapterHooks, load_pretrained
from ...models.rotary import original_length, scaled_context
from ..base import DECODER_DEFAULTS, DEFAULT_ROWS, SEQ2SEQ_DEFAULTS
from ..devices import choose_device, cuda_kernels, free_bytes, require_room
from ..paged import PagedBackend
from .sequential import SequentialRunner

if TYPE_CHECKING:
    from ...models.checkpoint import Checkpoint
    from ...settings import Settings

logger = logging.getLogger(__name__)

ONE_GPU_SHARE = 0.8


class TransformersBackend(PagedBackend):
    """The backend that runs a model's own transformers code.

    Jobs share one pass and the KV pool if the model takes our attention, and otherwise take turns.
    """

    takes_gguf = False

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        refuse_quantize(settings)
        seq2seq, config = checkpoint.config.is_encoder_decoder, checkpoint.config.get_text_config()
        positions, rope_switch = getattr(config, "max_position_embeddings", None), None
        scaling = str(getattr(config, "rope_scaling", None))
        if "longrope" in scaling:
            rope_switch = original_length(config)
        elif positions and "dynamic" not in scaling:  # whose factors one job would change for all
            positions = scaled_context(config, settings.max_total_tokens)
        context, input_tokens = self.lengths(positions, seq2seq)
        (device, dtype), adapters = choose_device(settings), self.open_adapters()
        spread = _needs_several_gpus(needed := _weight_bytes(checkpoint, dtype), device)
        if not spread:
            require_room(needed, device, "one of our own families")
        self.model = model = load_pretrained(checkpoint, device, dtype, spread)
        self.defaults = SEQ2SEQ_DEFAULTS if seq2seq else DECODER_DEFAULTS
        self._hooks, self._sequential = AdapterHooks(model, adapters), None
        try:
            if spread:
                raise UnsupportedModelError("it is spread over several GPUs")
            if rope_switch and context > rope_switch:
                raise UnsupportedModelError(f"its RoPE changes past {rope_switch} tokens")
            on_cpu = device.type == "cpu"
            kernels = ReferenceKernels() if on_cpu else cuda_kernels(device, dtype, False, False)
            network = host(model, kernels, context)
        except UnsupportedModelError as reason:
            logger.info("Jobs will take turns on this model, since %s", reason)
            self.limits = self._limits_in_turn(context, input_tokens)
            self._sequential = SequentialRunner(model, self.limits.cells, rope_switch)
        else:
            self.allocate_pool(network, context, input_tokens)
        manner = "jobs in turn" if self._sequential else "batched"
        self.description = f"{type(model).__name__}, {model.dtype} on {model.device} ({manner})"

    def _limits_in_turn(self, context: int, input_tokens: int) -> Limits:
        model, settings, config = (
            self.model,
            self.settings,
            self.checkpoint.config.get_text_config(),
        )
        seq2seq, rows = model.config.is_encoder_decoder, settings.max_batch_size or DEFAULT_ROWS
        width = model.get_input_embeddings().weight.shape[1]
        # A generous guess at the size of the model's own cache.
        cell_bytes = 2 * getattr(config, "num_hidden_layers", 32) * width * model.dtype.itemsize
        guess = max(context + seq2seq * input_tokens, free_bytes(model.device) // 2 // cell_bytes)
        return Limits(
            context,
            input_tokens,
            config.vocab_size,
            settings.max_batch_total_tokens or guess,
            rows,
            step_tokens=settings.max_batch_prefill_tokens or 256,
            beams=rows,
            embedding_width=0 if seq2seq else width,
            prompt_logprobs=True,
            encoder=seq2seq,
            shared_prompt=False,
        )

    def admit(self, request: Request, rows: Sequence[Row]) -> Any:
        return (
            self._sequential.admit(request, rows)
            if self._sequential
            else super().admit(request, rows)
        )

    def run(self, leases: Sequence[Any]) -> list[Outcome]:
        """Each adapter's jobs run apart, since a layer such as an expert sees only some rows."""
        run = self._sequential.run if self._sequential else super().run
        outcomes, groups = dict[Any, Outcome](), dict[int, list[Any]]()
        for lease in leases:
            groups.setdefault(self.adapter_of(lease.request), []).append(lease)
        for adapter, group in groups.items():
            with self._hooks.applying(adapter):
                outcomes |= dict(zip(group, run(group), strict=True))
        return [outcomes[lease] for lease in leases]

    def cell_usage(self) -> tuple[int, int]:
        return (self._sequential.pool.used, 0) if self._sequential else super().cell_usage()

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        vectors: Tensor = self.model.get_input_embeddings()(
            torch.tensor(ids, device=self.model.device)
        )
        return vectors.float()


def refuse_quantize(settings: Settings) -> None:
    if settings.quantize in ("int8", "int4"):
        raise StartupError(
            f"the transformers backend has no QUANTIZE={settings.quantize}; use auto or none"
        )


def _needs_several_gpus(weight_bytes: int, device: torch.device) -> bool:
    """Spread layers take turns, so a model that leaves a useful cache on one GPU stays on one."""
    if device != torch.device("cuda") or torch.cuda.device_count() < 2:
        return False
    return weight_bytes > ONE_GPU_SHARE * free_bytes(device)


def _weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """0 for files that we cannot read, since transformers may."""
    try:
        if getattr(checkpoint.config, "quantization_config", None):
            return sum(path.stat().st_size for path in weight_files(checkpoint.folder))
        return checkpoint.open_weights().count * dtype.itemsize
    except StartupError:
        return 0
