"""A step's traffic with its device, in few copies, none of which makes the host wait.

Each copy costs a GPU about as much as a layer does, and one that blocks leaves it idle. So a pass,
and then its sampling, first `put`s whatever it will need. All results are asked for with `fetch`
before any is looked at. On a CPU nothing is copied.
"""

from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contracts import Floats

ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is less aligned


@dataclass(slots=True)
class Upload:
    """An array on its way to the device. It has its `tensor` once it is sent."""

    array: NDArray[Any]
    tensor: Tensor = field(init=False)


@dataclass(slots=True)
class Download:
    """A float32 tensor on its way to the host. It has its `array` once it is received."""

    tensor: Tensor
    array: Floats = field(init=False)


@cache
def _torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


class Transfers:
    """The uploads and the downloads of one step."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.local = device, device.type == "cpu"
        self._uploads: list[Upload] = []
        self._downloads: list[Download] = []
        self._arrival: tuple[Tensor, torch.cuda.Event] | None = None  # once they are on their way

    def put(self, values: Any, dtype: type | None = None) -> Upload:
        upload = Upload(np.ascontiguousarray(values, dtype))
        if self.local:
            upload.tensor = torch.from_numpy(upload.array)
        else:
            self._uploads.append(upload)
        return upload

    def send(self) -> None:
        """Start to copy all that was put, without waiting for the device."""
        uploads, self._uploads = self._uploads, []
        if not uploads:
            return
        sizes = (-(-each.array.nbytes // ALIGNMENT) * ALIGNMENT for each in uploads)
        *starts, total = accumulate(sizes, initial=0)
        # torch caches pinned memory, and hands a block out again only when its copy has ended.
        staging = torch.empty(total, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        host = staging.numpy()
        for upload, start in zip(uploads, starts, strict=True):
            host[start : start + upload.array.nbytes] = upload.array.ravel().view(np.uint8)
        whole = staging.to(self.device, non_blocking=True)
        typed = {each: whole.view(_torch_type(each)) for each in {x.array.dtype for x in uploads}}
        for upload, start in zip(uploads, starts, strict=True):
            array, size = upload.array, upload.array.itemsize
            strides = [stride // size for stride in array.strides]
            upload.tensor = typed[array.dtype].as_strided(array.shape, strides, start // size)

    def fetch(self, tensor: Tensor) -> Download:
        self._downloads.append(download := Download(tensor.float()))
        return download

    def send_back(self) -> None:
        """Start to copy all that was fetched. Later launches cannot change or delay it."""
        if self.device.type != "cuda" or self._arrival or not self._downloads:
            return
        first, *others = (each.tensor for each in self._downloads)
        whole = torch.cat([each.flatten() for each in (first, *others)]) if others else first
        host = torch.empty(whole.shape, dtype=whole.dtype, pin_memory=True)
        host.copy_(whole, non_blocking=True)
        self._arrival = host, torch.cuda.current_stream(self.device).record_event()

    def receive(self) -> None:
        """Wait for all that was fetched, and fill it in."""
        self.send_back()
        downloads, self._downloads = self._downloads, []
        if not self._arrival:
            for download in downloads:
                download.array = download.tensor.detach().cpu().numpy()
            return
        (host, arrived), self._arrival = self._arrival, None
        arrived.synchronize()
        numbers, start = host.detach().numpy().flatten(), 0  # a copy, since pinned memory is scarce
        for download in downloads:
            end = start + download.tensor.numel()
            download.array, start = numbers[start:end].reshape(download.tensor.shape), end
