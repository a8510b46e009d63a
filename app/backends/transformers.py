"""Any other causal or encoder-decoder model, run by transformers and stepped by our engine.

Each job keeps a cache of the model's own kind, so jobs take turns within a step.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from ..contracts import Limits, Move, Outcome, Request, Row
from ..errors import ModelTooLargeError, StartupError
from ..models.rotary import original_length, scaled_context
from ..models.sources import open_weights
from ..runtime.lease import RowLease
from ..runtime.sampler import choose
from ..runtime.scoring import score_prompt
from .base import DECODER_DEFAULTS, DEFAULT_ROWS, SEQ2SEQ_DEFAULTS, Backend
from .devices import choose_device, free_bytes

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

logger = logging.getLogger(__name__)

ONE_GPU_SHARE = 0.8


class CellCounts:
    """A stand-in for a KV pool. The model's caches grow by themselves, so it only counts."""

    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self._held: dict[object, int] = {}

    def grow(self, holder: object, cells: int) -> bool:
        """Let `holder` have at least that many cells, if there are enough."""
        held = self._held.get(holder, 0)
        more = max(0, cells - held)
        if self.used + more > self.size:
            return False
        self._held[holder], self.used = held + more, self.used + more
        return True

    def release(self, holder: object) -> None:
        self.used -= self._held.pop(holder, 0)


class CacheLease(RowLease):
    """A lease that holds a job's own transformers cache."""

    def __init__(self, request: Request, rows: Sequence[Row], pool: CellCounts) -> None:
        super().__init__(request, rows)
        self.cache: Any = None
        self.encoded: Tensor | None = None
        self._pool = pool

    @property
    def preemptible(self) -> bool:
        return self.divisible

    def reserve(self) -> bool:
        """Count its cells. A recurrent model's job cannot be resumed, so it takes all at once."""
        request = self.request
        output = self.reserved_output if self.divisible else request.max_new_tokens
        each_row = len(request.source) + request.prompt_length + output
        return self._pool.grow(self, request.width * each_row)

    def plan(self, budget: int, draft: Sequence[int]) -> int | None:
        each_row = len(self.request.source) + self.known
        fits = self._pool.grow(self, self.request.width * each_row)
        return super().plan(budget, draft) if fits else None

    @torch.inference_mode()
    def commit(self, moves: Sequence[Move]) -> None:
        rows = self.planned_rows
        super().commit(moves)
        parents = [move.parent if rows > 1 else 0 for move in moves][: self.planned_rows]
        if self.cache is None or not moves or parents == list(range(rows)):
            return
        if isinstance(self.cache, tuple):  # as some models of transformers 4 keep it
            self.cache = tuple(tuple(part[parents] for part in layer) for layer in self.cache)
        else:
            self.cache.reorder_cache(torch.tensor(parents))

    def close(self) -> None:
        self.cache = self.encoded = None
        self._pool.release(self)


class TransformersBackend(Backend[CacheLease]):
    """The backend that runs a model's own transformers code."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if settings.quantize == "int8":
            raise StartupError("the transformers backend has no QUANTIZE=int8; use auto or none")
        encoder, config = checkpoint.config.is_encoder_decoder, checkpoint.config.get_text_config()
        positions, self._rope_switch = getattr(config, "max_position_embeddings", None), None
        scaling = str(getattr(config, "rope_scaling", None))
        if "longrope" in scaling:
            self._rope_switch = original_length(config)
        elif positions and "dynamic" not in scaling:  # whose factors one job would change for all
            positions = scaled_context(config, settings.max_total_tokens)
        context, input_tokens = self.lengths(positions, encoder)
        self.model = model = _load(checkpoint, *choose_device(settings))
        self.defaults = SEQ2SEQ_DEFAULTS if encoder else DECODER_DEFAULTS
        self.description = f"{type(model).__name__}, {model.dtype} on {model.device}"
        self._arguments = inspect.signature(model.forward).parameters
        width, rows = (
            model.get_input_embeddings().weight.shape[1],
            settings.max_batch_size or DEFAULT_ROWS,
        )
        # A generous guess at the size of the model's own cache.
        cell_bytes = 2 * getattr(config, "num_hidden_layers", 32) * width * model.dtype.itemsize
        guess = max(context + encoder * input_tokens, free_bytes(model.device) // 2 // cell_bytes)
        self.limits = Limits(
            context,
            input_tokens,
            config.vocab_size,
            settings.max_batch_total_tokens or guess,
            rows,
            step_tokens=settings.max_batch_prefill_tokens or 256,
            beams=rows,
            embedding_width=0 if encoder else width,
            prompt_logprobs=True,
            encoder=encoder,
            shared_prompt=False,
        )
        self._pool = CellCounts(self.limits.cells)

    def admit(self, request: Request, rows: Sequence[Row]) -> CacheLease | None:
        lease = CacheLease(request, rows, self._pool)
        # Recurrent layers take any call that comes with a cache for a one-token step.
        lease.divisible = not getattr(self.model, "_is_stateful", False)
        if self._rope_switch and lease.known > self._rope_switch:
            lease.divisible = False  # a first chunk would take the factors for short sequences
        return lease if lease.reserve() else None

    def run(self, leases: Sequence[CacheLease]) -> list[Outcome]:
        outcomes = []
        for lease in leases:
            try:
                outcomes.append(self._step(lease))
            except Exception as error:  # a cache changes in place, so no step can be run again
                outcomes.append(Outcome(error=error))
        return outcomes

    def cell_usage(self) -> tuple[int, int]:
        return self._pool.used, 0

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Tensor:
        vectors: Tensor = self.model.get_input_embeddings()(
            torch.tensor(ids, device=self.model.device)
        )
        return vectors.float()

    @torch.inference_mode()
    def _step(self, lease: CacheLease) -> Outcome:
        request = lease.request
        scoring = request.prompt_logprobs and lease.in_prompt
        if self._rope_switch and lease.computed <= self._rope_switch < lease.known:
            lease.cache = None  # its keys have the factors for short sequences
        arguments = self._inputs(lease)
        if "logits_to_keep" in self._arguments and not scoring:
            arguments["logits_to_keep"] = 1
        if lease.cache is not None:
            arguments["cache" if "cache" in self._arguments else "past_key_values"] = lease.cache
        result = self.model(**arguments, use_cache=True, output_hidden_states=request.keep_hidden)
        lease.cache = result["cache"] if "cache" in result else result.get("past_key_values")
        scored = score_prompt(lease, result.logits[0, -lease.planned :]) if scoring else {}
        hidden = result.hidden_states[-1][:, -1] if request.keep_hidden else None
        (outcome,) = choose([lease], result.logits[:, -1], hidden)
        outcome.prompt_tokens = scored
        return outcome

    def _inputs(self, lease: CacheLease) -> dict[str, Any]:
        model, request, rows = self.model, lease.request, lease.rows[: lease.planned_rows]
        # A model that returns no cache reads the whole history at every step.
        start, end = lease.computed * (lease.cache is not None), lease.computed + lease.planned
        ids = torch.tensor(
            [lease.ids_between(row, start, end) for row in rows], device=model.device
        )
        if request.source:
            if lease.encoded is None:
                source = torch.tensor([request.source], device=model.device)
                lease.encoded = model.get_encoder()(input_ids=source)[0]
            encoded = lease.encoded.expand(len(rows), -1, -1)
            wrapped = transformers.modeling_outputs.BaseModelOutput(encoded)
            return {"decoder_input_ids": ids, "encoder_outputs": wrapped}
        if request.embeddings is None or start >= len(request.embeddings):
            return {"input_ids": ids}
        vectors, x = request.embeddings[start:end], model.get_input_embeddings()(ids)
        x[:, : len(vectors)] = torch.from_numpy(vectors)
        return {"inputs_embeds": x}


def _load(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    seq2seq = checkpoint.config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    options: dict[str, Any] = {"torch_dtype" if transformers.__version__ < "5" else "dtype": dtype}
    spread = _needs_several_gpus(checkpoint, device, dtype)
    try:
        model, report = kind.from_pretrained(
            checkpoint.folder,
            trust_remote_code=checkpoint.trust_remote_code,
            output_loading_info=True,
            device_map="auto" if spread else None,
            **options,
        )
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise StartupError(f"transformers cannot load {checkpoint.name}: {reason}") from error
    if missing := sorted(report["missing_keys"]):
        raise StartupError(f"the checkpoint lacks {len(missing)} weights: {', '.join(missing[:5])}")
    places = getattr(model, "hf_device_map", {}).values()
    if offloaded := sum(place in ("cpu", "disk") for place in places):
        logger.warning(
            "The GPUs are too small for this model: %d of its %d parts are kept on the CPU or the "
            "disk, which makes it many times slower",
            offloaded,
            len(places),
        )
    try:
        return (model if spread else model.to(device)).eval()
    except torch.OutOfMemoryError as error:
        raise ModelTooLargeError(
            f"the weights of {checkpoint.name} do not fit on {device}"
        ) from error


def _needs_several_gpus(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> bool:
    """Spread layers take turns, so a model that leaves a useful cache on one GPU stays on one."""
    if device != torch.device("cuda") or torch.cuda.device_count() < 2:
        return False
    weights = open_weights(checkpoint.folder).count * dtype.itemsize
    return weights > ONE_GPU_SHARE * free_bytes(device)
