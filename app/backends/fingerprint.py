"""A model's fingerprint: a hash of all that shapes its KV, besides a request's own part."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from ..errors import StartupError
from ..kernels.interface import Kernels
from ..models.adapters import Adapter
from ..models.checkpoint import Checkpoint
from ..models.files import weight_files

SAMPLES = 16
_OUR_CODE = ("backends", "kernels", "models", "runtime")
_LIBRARIES = ("torch", "transformers", "numba", "llvmlite", "triton")


class Fingerprint:
    """A hash that starts from a checkpoint, and takes in the rest as it is loaded.

    Make it before any weight is read, or a file that is replaced meanwhile would lend its identity
    to the old weights. That identity includes the time of the last change, which no copy can keep.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._hash = hashlib.sha256()
        self.add(checkpoint.config.to_json_string(use_diff=False))
        for path in sorted(_files(checkpoint)):
            with suppress(PermissionError):  # which loading will report, if it needs the file
                self._add_file(path)
        package = Path(__file__).parent.parent
        for path in sorted(path for name in _OUR_CODE for path in (package / name).rglob("*.py")):
            self._hash.update(path.read_bytes())
        for library in _LIBRARIES:
            with suppress(PackageNotFoundError):
                self.add(library, version(library))

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def add(self, *values: object) -> None:
        """Each must have the same `repr` in every process."""
        self._hash.update(repr(values).encode())

    def _add_file(self, path: Path) -> None:
        """With samples of its bytes, for mounts that make times up."""
        status = path.stat()
        self.add(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        with path.open("rb", 0) as file:
            for sample in range(SAMPLES):
                file.seek(sample * status.st_size // SAMPLES)
                self._hash.update(file.read(4096))

    def add_adapters(self, adapters: Mapping[str | None, Adapter]) -> None:
        for name, adapter in adapters.items():
            tensors = {layer: [each.down, each.up] for layer, each in adapter.updates.items()}
            for layer, copy in adapter.base_copies.items():
                tensors.setdefault(layer, []).append(copy)
            for layer in sorted(tensors):
                self.add(name, layer, adapter.transposed, [each.shape for each in tensors[layer]])
                for tensor in tensors[layer]:
                    self._hash.update(tensor.float().contiguous().numpy().data)

    def add_kernels(self, kernels: Kernels) -> None:
        on_gpu = kernels.device.type == "cuda"
        self.add(
            type(kernels).__name__,
            re.sub(r", \d+ threads", "", kernels.description),  # they share out the same sums
            kernels.dtype,
            torch.cuda.get_device_name(kernels.device) if on_gpu else None,
            torch.backends.cpu.get_cpu_capability(),
        )


def _files(checkpoint: Checkpoint) -> Iterable[Path]:
    if checkpoint.gguf_file:
        return {checkpoint.gguf_file.path, *(x.path for x in checkpoint.gguf_file.tensors.values())}
    try:
        return [*weight_files(checkpoint.folder), *checkpoint.folder.glob("*.py")]
    except StartupError:  # only transformers knows which of them it reads
        return filter(Path.is_file, checkpoint.folder.iterdir())
