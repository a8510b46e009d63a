"""A throwaway PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import psycopg


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __init__(self, folder):
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._program = shutil.which("pg_ctl") or (debian and debian[-1])
        assert self._program, "install PostgreSQL's server (Debian: postgresql)"
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(folder, self._user)
        self._folder, self._port = folder, free_port()
        self._control("initdb", "-o", "--username=tokenmill --auth=trust --no-sync --encoding=UTF8")

    def _control(self, *words):
        command = [self._program, "-D", f"{self._folder}/data", *words]
        subprocess.run(
            command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL
        )

    def start(self):
        self._control("start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self._port} -k ''")

    def stop(self):
        self._control("stop", "-m", "fast")

    @property
    def process(self):
        return psutil.Process(int(Path(self._folder, "data/postmaster.pid").read_text().split()[0]))

    def new_database(self):
        server, name = f"postgresql://tokenmill@127.0.0.1:{self._port}", f"t{uuid.uuid4().hex}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


@contextmanager
def postgres_server():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()
