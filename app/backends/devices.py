"""Turns DEVICE, DTYPE, QUANTIZE and THREADS into a device and the kernels for it."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import torch

from ..errors import StartupError
from ..kernels.interface import Kernels
from ..kernels.reference import ReferenceKernels
from ..machine import free_memory, usable_cores

if TYPE_CHECKING:
    from ..settings import Settings

logger = logging.getLogger(__name__)


def choose_device(settings: Settings) -> tuple[torch.device, torch.dtype]:
    torch.set_num_threads(settings.threads or usable_cores())
    name = settings.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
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
        from ..kernels.cpu.formats import INT8
        from ..kernels.cpu.recorder import CpuKernels
    except ImportError as error:
        raise StartupError(
            f"the fast CPU kernels need Numba ({error}); install numba, or set QUANTIZE=none"
        ) from error
    return CpuKernels(torch.get_num_threads(), INT8 if wide_activations else None)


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
