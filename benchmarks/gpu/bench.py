"""What both stages work with: the models that were asked for, and servers on the card."""

import gc
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.shapes import config_of
from benchmarks.random_models import is_encoder, save_weightless
from benchmarks.server import ServerProcess, server_process

# Of the card and of the disk, for a model of a few layers; and of the card, for all else.
SHORT_MODEL_BYTES, SPARE_BYTES = 5e9, 17e9
FAILED = "FAILED"


@dataclass(frozen=True)
class Bench:
    scratch: Path
    launcher: str | None  # of a rehearsal's servers
    only: Sequence[str] = ()  # words, of which a case's name must have one

    def wants(self, name: str) -> bool:
        return not self.only or any(word in name for word in self.only)

    def sized(self, count: int) -> int:
        """A number of tokens or of clients, which a rehearsal shrinks."""
        return 2 + count // 1024 if self.launcher and count > 1 else count

    def config(self, name: str, layers: int | None = None) -> Any:
        return config_of(name, 1, tiny=True) if self.launcher else config_of(name, layers)

    @property
    def dtype(self) -> torch.dtype:
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def free_bytes(self) -> int:
        """On the card, once this process has given back what it can."""
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def side_by_side(self) -> ThreadPoolExecutor:
        """Threads for as many short models as fit, since their servers mostly compile kernels."""
        room = min(self.free_bytes() - SPARE_BYTES, shutil.disk_usage(self.scratch).free)
        return ThreadPoolExecutor(max(1, int(room / SHORT_MODEL_BYTES)))

    @contextmanager
    def process(self, folder: Path, *program: str, **settings: Any) -> Iterator[ServerProcess]:
        launcher = self.launcher.split() if self.launcher else []
        if launcher:
            settings |= {"max_batch_size": 5, "max_batch_prefill_tokens": 8, "max_input_tokens": 18}
        with server_process(
            folder,
            ready=False,
            command=[sys.executable, "-m", *launcher, *(program or ["tokenmill"])],
            device="cuda",
            data_dir=self.folder(),
            max_concurrent_requests=512,
            **settings,
        ) as server:
            yield server

    @contextmanager
    def weightless(self, config: Any, **settings: Any) -> Iterator[tuple[ServerProcess, Path]]:
        """A server of random weights, and the file that it waits for before it takes the card."""
        folder = save_weightless(config, self.folder())
        gate = self.folder() / "gate"
        with self.process(folder, "benchmarks.gpu.weightless", str(gate), **settings) as server:
            yield server, gate


@contextmanager
def serving(server: ServerProcess) -> Iterator[str]:
    """The URL of a server that must never leave its fast path. It ends afterwards."""
    try:
        server.wait_for("Ready in")
        if "(Triton, graphs)" not in server.log:
            raise RuntimeError(f"the server fell back:\n{server.log}")
        yield server.url
    finally:
        server.process.kill()
        server.process.wait()
        if "Traceback" in server.log:
            raise RuntimeError(f"the server failed:\n{server.log[-4000:]}")


def small_pools(config: Any) -> dict[str, int]:
    """The settings with which a server leaves the card's memory to others."""
    return {} if is_encoder(config) else {"max_batch_total_tokens": 8192, "max_batch_size": 8}


def title(shape: str, quantize: str) -> str:
    return shape if quantize == "none" else f"{shape} in {quantize}"


def failure(name: str, error: Exception) -> tuple[str, str, str]:
    """The row of a case that raised. The others still run, since a card's time is dear."""
    print(f"{name}: {error!r}".replace("\\n", "\n"), file=sys.stderr)
    return name, FAILED, ""
