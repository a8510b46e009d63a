"""The device and its kernels, from DEVICE, DTYPE, QUANTIZE and THREADS, and the room on it."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..contracts import Constraints, Limits, Request, Row, Sampling
from ..errors import ModelTooLargeError, StartupError
from ..kernels.interface import Batch, Kernels, StepBounds
from ..kernels.reference import ReferenceKernels
from ..kernels.transfers import Transfers
from ..machine import free_memory, usable_cores
from ..models.network import Network, Packed, PoolSizes
from ..runtime.lease import RowLease
from ..runtime.sampler import choose

if TYPE_CHECKING:
    from ..settings import Settings


logger = logging.getLogger(__name__)

# Of the card, for what a rehearsal leaves out: long histories on their way to the sampler, kernels
# that CUDA loads at their first use, fragmentation, and the writes of the memory backend.
MARGIN_SHARE = 0.025


def choose_device(settings: Settings) -> tuple[torch.device, torch.dtype]:
    torch.set_num_threads(settings.threads or usable_cores())
    device = torch.device(name := _device_name(settings))
    if device.type == "cpu":
        if settings.dtype not in ("auto", "float32"):
            raise StartupError(
                f"DTYPE={settings.dtype} needs a GPU; on a CPU, choose with QUANTIZE"
            )
        return device, torch.float32
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        raise StartupError(
            f"DEVICE is {name}, but torch {torch.__version__} sees {found} GPUs; "
            "check the driver (CUDA 13 needs 580) and the container's --gpus flag, "
            "or set DEVICE=cpu"
        )
    torch.cuda.set_device(device.index or 0)
    if settings.dtype != "auto":
        return device, getattr(torch, settings.dtype)
    native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return device, torch.bfloat16 if native_bfloat16 else torch.float16


def choose_kernels(
    settings: Settings,
    float16_overflows: bool = False,
    wide_activations: bool = False,
    quantized: bool = False,
    for_tower: bool = False,
) -> Kernels:
    """`quantized` says that the checkpoint is, so that a GPU does not widen it to 16 bits."""
    device, dtype = choose_device(settings)
    if dtype == torch.float16 and float16_overflows:
        if settings.dtype == "float16":
            raise StartupError("this model overflows in float16; set DTYPE=bfloat16 or float32")
        dtype = torch.float32
    if device.type == "cuda":
        int8 = settings.quantize in ("int8", "int4") or (quantized and settings.quantize != "none")
        return cuda_kernels(device, dtype, int8, graphs=not settings.enforce_eager)
    if settings.quantize == "none":
        return ReferenceKernels(device, dtype)
    try:
        from ..kernels.cpu.formats import FASTEST_FOR_TOWERS, INT8
        from ..kernels.cpu.recorder import CpuKernels
    except ImportError as error:
        raise StartupError(
            f"the fast CPU kernels need Numba ({error}); install numba, or set QUANTIZE=none"
        ) from error
    weights = INT8 if wide_activations else FASTEST_FOR_TOWERS if for_tower else None
    return CpuKernels(torch.get_num_threads(), weights)


def compile_common_kernels(settings: Settings) -> None:
    """Have other processes begin with the CPU kernels that every network needs, if ours will."""
    if _on_cpu_kernels(settings):
        with suppress(ImportError):  # `choose_kernels` explains that
            from ..kernels.cpu.catalog import COMMON
            from ..kernels.cpu.compilers import compile_beside

            compile_beside(COMMON, settings.threads or usable_cores())


def compile_every_kernel(settings: Settings) -> None:
    """Compile the CPU kernels of all families and weight formats, if these settings use any."""
    if _on_cpu_kernels(settings):
        with suppress(ImportError):
            from ..kernels.cpu.catalog import EVERYTHING
            from ..kernels.cpu.compilers import compile_all

            compile_all(EVERYTHING, settings.threads or usable_cores())


def _on_cpu_kernels(settings: Settings) -> bool:
    ours = settings.backend in ("auto", "decoder", "seq2seq", "memory")
    return ours and settings.quantize != "none" and _device_name(settings) == "cpu"


def _device_name(settings: Settings) -> str:
    if settings.device != "auto":
        return settings.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def cuda_kernels(device: torch.device, dtype: torch.dtype, int8: bool, graphs: bool) -> Kernels:
    try:
        from ..kernels.cuda.kernels import CudaKernels
    except ImportError as error:
        logger.warning("Using the slower reference kernels, since Triton is missing: %s", error)
        return ReferenceKernels(device, dtype, int8)
    return CudaKernels(device, dtype, int8, graphs)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def require_room(needed: float, device: torch.device, remedies: str) -> None:
    """Refuse weights of so many bytes before any is read, unless they fit."""
    if needed > (free := free_bytes(device)):
        raise ModelTooLargeError(
            f"the weights need {needed / 1e9:.1f} GB, and {device} has {max(free, 0) / 1e9:.1f} GB "
            f"free; choose a smaller model, {remedies}, or a larger machine"
        )


def step_bounds(limits: Limits) -> StepBounds:
    """The scheduler may overdraw a step's budget for its last job, and for its assured one."""
    indivisible = max(limits.rows, limits.encoder * limits.input_tokens, limits.longest_span)
    drafts = 2 * limits.draft_tokens
    rows = max(limits.step_tokens, limits.rows + drafts) + limits.step_tokens // 2 + 2 * indivisible
    longest = min(limits.context + limits.encoder * limits.input_tokens, limits.cells)
    windows = limits.rows * limits.costs.window + rows if limits.costs.window else 0
    return StepBounds(rows, max(rows, limits.rows * longest) + windows, limits.draft_tokens)


@torch.inference_mode()
def room_for_pool(network: Network, limits: Limits, top_n: int) -> int:
    """The bytes that stay free with every graph captured and the worst step run."""
    device, bounds = network.kernels.device, step_bounds(limits)
    network.allocate(PoolSizes(1, 1, 1), bounds)
    source = _blank_pass(bounds.rows) if limits.encoder else None
    packed = _blank_pass(bounds.rows, source, limits.embedding_width)
    hidden = network.forward(packed, Transfers(device))[: limits.rows]
    logits = network.logits(hidden, packed.batch)
    ranking = network.kernels.ranking(limits.vocabulary)
    choose([_costliest_job(limits.rows, top_n)], logits, hidden, ranking)
    # torch keeps what it has once allocated, so the driver's figure is that of the peak.
    free, total = torch.cuda.mem_get_info(device)
    return free - int(max(MARGIN_SHARE * total, network.kernels.attention_share * free))


def _blank_pass(rows: int, source: Packed | None = None, embedding_width: int = 0) -> Packed:
    """Rows that share one cell and attend to nothing, which takes no less memory."""
    zeros, spans = np.zeros(rows, np.int32), np.empty((0, 4), np.int32)
    vectors = [(0, np.zeros((rows, embedding_width), np.float32))] if embedding_width else []
    batch = Batch(zeros, zeros, zeros, spans, spans)
    return Packed([0] * rows, batch, vectors, source)


def _costliest_job(rows: int, top_n: int) -> RowLease:
    request = Request(
        [0],
        1,
        search=Sampling(0, temperature=2, top_k=1 << 30, top_p=0.9, min_p=0.1, typical_p=0.9),
        sequences=rows,
        constraints=Constraints(repetition_penalty=2, mask_tokens=[0]),
        logprobs="raw",
        top_n_tokens=top_n,
        keep_hidden=True,
    )
    lease = RowLease(request, [Row(index) for index in range(rows)])
    lease.plan(1, ())
    return lease
