"""One step's traffic with its device: all numbers go up in one copy, and come back in one.

Each copy costs a GPU about as much as a layer does, and one that blocks leaves it idle. So a step
first `put`s whatever it will need, and asks to `fetch` its results before it looks at any.
On a CPU nothing is copied.
"""

from dataclasses import dataclass, field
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
    """An array on its way to the device."""

    array: NDArray[Any]
    sent: tuple[Tensor, int] | None = None  # the bytes on the device, and its place among them

    @property
    def tensor(self) -> Tensor:
        """The array on the device. It must have been sent."""
        own = torch.from_numpy(self.array)
        if self.sent is None:
            return own
        whole, start = self.sent
        return whole[start : start + own.nbytes].view(own.dtype).view(own.shape)


@dataclass(slots=True)
class Download:
    """A float32 tensor on its way to the host. It has its `array` once it is received."""

    tensor: Tensor
    array: Floats = field(init=False)


class Transfers:
    """The uploads and the downloads of one step."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.local = device, device.type == "cpu"
        self._uploads: list[Upload] = []
        self._downloads: list[Download] = []

    def put(self, values: Any, dtype: type | None = None) -> Upload:
        self._uploads.append(upload := Upload(np.ascontiguousarray(values, dtype)))
        return upload

    def send(self) -> None:
        """Start to copy all that was put, without waiting for the device."""
        uploads, self._uploads = self._uploads, []
        if self.local or not uploads:
            return
        sizes = (-(-each.array.nbytes // ALIGNMENT) * ALIGNMENT for each in uploads)
        *starts, total = accumulate(sizes, initial=0)
        # torch caches pinned memory, and hands a block out again only when its copy has ended.
        staging = torch.empty(total, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        host = staging.numpy()
        for upload, start in zip(uploads, starts, strict=True):
            host[start : start + upload.array.nbytes] = upload.array.ravel().view(np.uint8)
        whole = staging.to(self.device, non_blocking=True)
        for upload, start in zip(uploads, starts, strict=True):
            upload.sent = whole, start

    def fetch(self, tensor: Tensor) -> Download:
        self._downloads.append(download := Download(tensor.detach().float()))
        return download

    def receive(self) -> None:
        """Wait for the device, and fill in all that was fetched."""
        downloads, self._downloads = self._downloads, []
        if self.local or len(downloads) < 2:
            for download in downloads:
                download.array = download.tensor.cpu().numpy()
            return
        numbers = torch.cat([each.tensor.flatten() for each in downloads]).cpu()
        parts = numbers.split([each.tensor.numel() for each in downloads])
        for download, part in zip(downloads, parts, strict=True):
            download.array = part.view(download.tensor.shape).numpy()
