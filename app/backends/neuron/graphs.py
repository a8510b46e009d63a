"""Neuron's compiled graphs: compiling them, and the folder that keeps them for later starts."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from platformdirs import user_cache_path

from ...errors import StartupError
from ...machine import free_memory, release_memory, usable_cores
from ...models.checkpoint import old_rope_fields
from .sdk import uncompiled

if TYPE_CHECKING:
    from ...models.checkpoint import Checkpoint
    from ...settings import Settings
    from .plan import Plan

logger = logging.getLogger(__name__)

COMPILER_BYTES = 12 << 30  # allowed for each; AWS gives no figure
PROGRESS_SECONDS = 60.0
CHECKSUMS = "checksums.json"
_COMPILER_CACHE = "NEURON_COMPILE_CACHE_URL"
_TOOLS = ("transformers-neuronx", "torch-neuronx", "neuronx-cc")


class Graphs:
    """The graphs of one config and plan. They hold no weights, so fine-tunes can share them."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, plan: Plan) -> None:
        self._checkpoint, self._settings, self._plan = checkpoint, settings, plan
        versions = {x: [each.version for each in metadata.distributions(name=x)] for x in _TOOLS}
        config = (checkpoint.folder / "config.json").read_text()
        parts = [config, asdict(plan), versions, os.environ.get("NEURON_CC_FLAGS")]
        if rope := old_rope_fields(checkpoint.config):  # `uncompiled` gives the SDK these too
            parts.append(rope)
        root = settings.neuron_cache_dir or user_cache_path("tokenmill") / "neuron"
        self.folder = root / hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    @property
    def whole(self) -> bool:
        """Whether they are saved, and undamaged."""
        try:
            return bool(
                json.loads((self.folder / CHECKSUMS).read_text()) == _checksums(self.folder)
            )
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False
        except OSError as error:  # no damage, so other replicas must keep them
            raise StartupError(f"cannot read the compiled graphs: {error}") from error

    def load(self) -> Any:
        """The model on the device, compiled now if need be."""
        if self.whole:
            logger.info("Loading compiled graphs from %s", self.folder)
            model = uncompiled(self._checkpoint, self._plan)
            model.load(str(self.folder))
            try:
                model.to_neuron()
                return model
            except FileNotFoundError:  # the SDK does not fall back to compiling
                del model
            release_memory()  # of the weights that it has put on the device
        model = self._compile(on_device=True)
        try:
            self._save(model)
        except StartupError as error:
            logger.warning("The next start will compile again: %s", error)
        return model

    def fill(self) -> None:
        """Compile and save them unless that is done. This needs no device."""
        if not self.whole:
            with self._scratch():  # fails now, rather than after the compile
                pass
            os.environ.setdefault("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")  # inf2 has its cores
            self._save(self._compile(on_device=False))

    def _compile(self, on_device: bool) -> Any:
        if os.path.lexists(self.folder):
            logger.warning("The graphs in %s are damaged or incomplete", self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)
        plan, fitting = self._plan, max(1, free_memory() // COMPILER_BYTES)
        workers = self._settings.neuron_compile_workers or min(fitting, usable_cores(), plan.graphs)
        logger.info(
            "Compiling %d graphs for Neuron, %d at a time, which can take an hour: %s",
            *(plan.graphs, workers, plan),
        )
        model = uncompiled(self._checkpoint, plan, workers)
        with _compiler_cache() as cache, _logging_progress(cache, plan.graphs):
            try:
                model.to_neuron() if on_device else model.cpu_compile()
            except Exception as error:
                raise StartupError(
                    f"compiling for Neuron failed ({error!r}); if the host ran out of memory, "
                    "lower NEURON_COMPILE_WORKERS, or run `tokenmill compile` on a larger one"
                ) from error
        return model

    def _save(self, model: Any) -> None:
        """By a rename, so that no replica sees half of them."""
        with self._scratch() as scratch:
            model.save(str(fresh := scratch / "graphs"))
            (fresh / CHECKSUMS).write_text(json.dumps(_checksums(fresh)))
            if not self.whole:  # else another replica was first
                fresh.rename(self.folder)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        root = self.folder.parent
        try:
            root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                yield Path(scratch)
        except OSError as error:
            raise StartupError(
                f"graphs cannot be saved in {root} ({error.strerror}); see NEURON_CACHE_DIR"
            ) from error


def _checksums(folder: Path) -> dict[str, str]:
    return {x.name: hashlib.sha256(x.read_bytes()).hexdigest() for x in folder.glob("*.neff")}


@contextmanager
def _compiler_cache() -> Iterator[Path]:
    """The operator's cache for the compiler, or else a new one.

    A lasting one keeps failures, and the locks of a killed compile, which are waited on for ever.
    """
    if named := os.environ.get(_COMPILER_CACHE):
        yield Path(named)
        return
    with tempfile.TemporaryDirectory(prefix="neuron-", ignore_cleanup_errors=True) as fresh:
        os.environ[_COMPILER_CACHE] = fresh
        try:
            yield Path(fresh)
        finally:
            del os.environ[_COMPILER_CACHE]


@contextmanager
def _logging_progress(cache: Path, graphs: int) -> Iterator[None]:
    """The SDK says nothing of its progress, but each finished graph appears in the cache."""

    def count() -> int:
        return sum(name.endswith(".neff") for *_, names in os.walk(cache) for name in names)

    def log() -> None:
        while not finished.wait(PROGRESS_SECONDS):
            minutes = (time.monotonic() - began) / 60
            logger.info("Compiled %d of %d graphs in %.0f min", count() - before, graphs, minutes)

    finished, began, before = threading.Event(), time.monotonic(), count()
    threading.Thread(target=log, name="progress", daemon=True).start()
    try:
        yield
    finally:
        finished.set()
