"""A real `tokenmill serve` process on loopback, for benchmarks and tests."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass
class ServerProcess:
    process: "subprocess.Popen[bytes]"
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text()

    @property
    def url(self) -> str:
        return self.wait_for(r"Listening on (http://[^;]+)")[1]

    def wait_for(self, pattern: str, seconds: float = 600) -> re.Match[str]:
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.log):
                return found
            if ended:
                raise RuntimeError(f"the server never logged {pattern!r}:\n{self.log}")
            time.sleep(0.02)


@contextmanager
def server_process(
    model: object,
    *,
    ready: bool = True,
    command: Sequence[str] = (sys.executable, "-m", "tokenmill"),
    environment: Mapping[str, str] | None = None,
    **settings: object,
) -> Iterator[ServerProcess]:
    settings = {"model_id": model, "port": 0} | settings
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen([*command, *flags], stdout=log, stderr=log, env=environment)
        try:
            server = ServerProcess(process, Path(log.name))
            if ready:
                server.wait_for("Ready in")
            yield server
        finally:
            process.kill()
            process.wait()
