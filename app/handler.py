"""A checkpoint's own `handler.py`, imported and called as Hugging Face's inference toolkit does."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import chardet
from packaging.requirements import InvalidRequirement, Requirement
from pydantic_core import to_json

from .errors import GenerationError, StartupError, UnavailableError
from .llm import AsyncLLM
from .service.info import ServerInfo, of_any_server
from .service.lifecycle import Lifecycle
from .settings import DEFAULT_PAYLOAD_LIMIT, Settings
from .telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

FILE = "handler.py"
PACKAGE = "tokenmill_checkpoint"  # the name of the handler's folder, for its relative imports
_HEEDED = frozenset(
    {
        *("model_id", "revision", "backend", "trust_remote_code", "threads", "data_dir"),
        *("hostname", "default_hostname", "port", "api_key", "cors_allow_origin"),
        *("max_concurrent_requests", "max_client_batch_size", "payload_limit"),
        *("request_timeout", "client_timeout", "step_timeout", "graceful_termination_timeout"),
        *("log_level", "json_output", "otlp_endpoint", "otlp_service_name"),
    }
)

STOP_SECONDS = 5  # to wait for a call that is under way, which may be saving its state


@dataclass(frozen=True, slots=True)
class Handler:
    """A loaded `EndpointHandler`."""

    name: str
    folder: Path
    endpoint: Callable[[Any], Any]

    def __call__(self, body: Any) -> bytes:
        """The result as JSON, written before a next call can change what it refers to."""
        try:
            result = self.endpoint(body)
        except BaseException as error:  # even `sys.exit` ends only this request
            logger.error("The handler raised", exc_info=error)
            raise GenerationError(f"{type(error).__name__}: {error}") from error
        try:
            return to_json(result, inf_nan_mode="null", fallback=lambda array: array.tolist())
        except Exception as error:
            raise GenerationError(f"the handler's result is not JSON: {error}") from error


def load_handler(settings: Settings) -> Handler:
    if not settings.model_id:
        raise StartupError(f"BACKEND=handler needs a MODEL_ID that has a {FILE}")
    if not settings.trust_remote_code:
        raise StartupError(
            f"BACKEND=handler runs the code in {settings.model_id}; "
            "read it, then set TRUST_REMOTE_CODE=true"
        )
    folder = _locate(settings.model_id, settings.revision)
    _log_unused(settings)
    if unmet := ", ".join(_unmet_requirements(folder / "requirements.txt")):
        logger.warning("Of the handler's requirements.txt, these are not installed: %s", unmet)
    if settings.threads:
        import torch

        torch.set_num_threads(settings.threads)
    try:
        return Handler(settings.model_id, folder, _import(folder).EndpointHandler(str(folder)))
    except ModuleNotFoundError as error:
        raise StartupError(
            f"the handler needs the module {error.name}, and tokenmill installs nothing; "
            f"install it beside tokenmill{unmet and f'. Not installed: {unmet}'}"
        ) from error
    except (Exception, SystemExit) as error:
        logger.error("The handler raised while it loaded", exc_info=error)
        raise StartupError(f"{folder / FILE} did not load: {error!r}") from error


def _locate(name: str, revision: str | None) -> Path:
    if not (folder := Path(name).expanduser().absolute()).is_dir():
        from .models.hub import fetch_whole

        folder = fetch_whole(name, revision, FILE)
    if not (folder / FILE).is_file():
        raise StartupError(f"{name} has no {FILE}; leave BACKEND unset to serve its model")
    return folder


def _import(folder: Path) -> Any:
    """Import `handler.py`, so that both `from .memory import` and `import memory` find siblings."""
    for name in [name for name in [*sys.modules] if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]  # of a handler that this process loaded earlier
    sys.path.insert(0, str(folder))
    package = ModuleSpec(PACKAGE, None, is_package=True)
    package.submodule_search_locations = [str(folder)]
    sys.modules[PACKAGE] = module_from_spec(package)
    spec = spec_from_file_location(f"{PACKAGE}.handler", folder / FILE)
    assert spec
    module = sys.modules[spec.name] = sys.modules["handler"] = module_from_spec(spec)
    module.__name__ = "handler"  # as in the toolkit, since its saved objects refer to it by that
    exec(compile((folder / FILE).read_bytes(), folder / FILE, "exec"), vars(module))
    return module


def _unmet_requirements(path: Path) -> Iterator[str]:
    saved = path.read_bytes() if path.exists() else b""
    for line in saved.decode(chardet.detect(saved)["encoding"] or "utf-8", "replace").splitlines():
        try:
            wanted = Requirement(line.partition("#")[0].strip())
            if wanted.marker and not wanted.marker.evaluate():
                continue
            if not wanted.specifier.contains(have := metadata.version(wanted.name), True):
                yield f"{wanted} (found {have})"
        except metadata.PackageNotFoundError:
            yield str(wanted)
        except InvalidRequirement:  # a blank line, or one of pip's options
            continue


def _log_unused(settings: Settings) -> None:
    unused = [
        name.upper()
        for name, field in Settings.model_fields.items()
        if name not in _HEEDED and getattr(settings, name) != field.default
    ]
    if unused:
        logger.warning("The handler backend has no use for %s", ", ".join(unused))


class HandlerHost:
    """A `handler.py` on a thread of its own, which takes one call at a time in order of arrival."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.lifecycle = settings, Lifecycle(settings)
        self.metrics = Metrics(self._levels)
        self.payload_limit = self.import_limit = settings.payload_limit or DEFAULT_PAYLOAD_LIMIT
        self._thread = ThreadPoolExecutor(1, "handler")
        self._handler: Handler | None = None
        self._calls: set[Future[bytes]] = set()
        self._began: float | None = None  # of the call that is running
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._handler = await asyncio.wrap_future(self._thread.submit(load_handler, self.settings))
        self._watching = asyncio.create_task(self._watch())
        self.lifecycle.loaded = True

    async def stop(self) -> None:
        self.lifecycle.close()
        if self._watching:
            self._watching.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + STOP_SECONDS
        while self._began and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def call(self, body: Any, owner: str, arrived: float) -> bytes:
        """The handler's result as JSON. A call that has begun goes on even if this is cancelled."""

        def run() -> bytes:
            assert self._handler
            self._began = time.monotonic()
            self.metrics.observe_wait(self._began - arrived)
            try:
                return self._handler(body)
            finally:
                self._began = None

        async def in_turn() -> bytes:
            self._calls.add(call := self._thread.submit(run))
            call.add_done_callback(self._calls.discard)
            return await asyncio.wrap_future(call)

        return await self.lifecycle.run(owner, arrived, in_turn)

    @property
    def info(self) -> ServerInfo:
        if not self._handler:
            raise UnavailableError(self.lifecycle.unready)
        return describe_handler(self._handler, self.settings, self.payload_limit)

    async def _watch(self) -> None:
        patience = self.settings.step_timeout
        while time.monotonic() - (self._began or time.monotonic()) < patience:
            await asyncio.sleep(min(patience / 4, 5))
        self.lifecycle.fail(f"one call of the handler has lasted {patience:g} s")

    def _levels(self) -> dict[str, int]:
        running = int(self._began is not None)
        waiting = max(0, len(self._calls) - running)
        return {"active": self.lifecycle.active, "waiting": waiting, "running": running}


Host = AsyncLLM | HandlerHost  # what a server has behind its routes


def describe_handler(handler: Handler, settings: Settings, payload_limit: int) -> ServerInfo:
    return ServerInfo(
        model_id=handler.name,
        model_sha=handler.folder.name if handler.folder.parent.name == "snapshots" else None,
        backend="handler",
        runtime="its own code, one call at a time",
        **of_any_server(settings, payload_limit),
    )
