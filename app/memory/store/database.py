"""Connections and transactions: all that differs between SQLite and PostgreSQL."""

import logging
import os
import shutil
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, OperationalError, SQLAlchemyError

from ...errors import StartupError, UnavailableError, needs_extra
from . import migrations, schema

logger = logging.getLogger(__name__)

WAIT_SECONDS = 5  # for a lock or a connection
MOST_OVERFLOW = 25  # connections to PostgreSQL, besides the 5 that are kept open
LOG_BYTES = 8 << 20  # what SQLite's write-ahead log takes, besides one large row
_MIGRATION_LOCK = 0x746F6B656E6D696C

_BLOCK = 1 << 20


class Database:
    """A SQLite or PostgreSQL database with our tables in it."""

    def __init__(self, url: str | None, folder: Path, largest_row: int = 0) -> None:
        address = _address(url, folder)
        self._sqlite = address.get_backend_name() == "sqlite"
        self.name = address.set(query={}).render_as_string(hide_password=True)
        self._writing = threading.Lock()
        size = 2 * largest_row + LOG_BYTES
        self._file = Path(address.database or "")
        self._reserve = Reserve(self._file, size) if self._sqlite else None
        try:
            self._engine = _sqlite(address) if self._sqlite else _postgresql(address)
            with self.making_room():
                self._prepare()
        except ImportError as error:
            raise StartupError(needs_extra("DATABASE_URL", "postgres")) from error
        except (SQLAlchemyError, OSError) as error:
            raise StartupError(
                f"cannot open or write the memory store at {self.name} ({_reason(error)}); "
                "check DATA_DIR or DATABASE_URL"
            ) from error

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Connection]:
        """A transaction. Reads see one moment, and writes are on disk, all or none, at its end."""
        try:
            with self._transaction(write) as connection:
                yield connection
        except SQLAlchemyError as error:
            logger.error("The memory store failed: %s", _reason(error))
            cause = _reason(error) if self._sqlite else "the database did not answer"
            raise UnavailableError(f"the memory store failed ({cause}); try again") from None

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """A block whose writes work on a full disk too, as long as they are few or free space."""
        if not self._reserve:
            yield
            return
        self._reserve.release_if_needed()
        yield
        self._reserve.restore()

    @contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Try for a lock that ends with the block or with its process. Yields whether it got it."""
        if self._sqlite:
            with _file_lock(self._file.with_name(f"{self._file.name}-{name}")) as free:
                yield free
            return
        lock = func.pg_try_advisory_xact_lock(zlib.crc32(name.encode()))
        with self.transaction(write=True) as connection:
            yield bool(connection.scalar(select(lock)))

    def erase_traces(self) -> None:
        """Empty SQLite's write-ahead log, which would keep deleted pages and their disk space."""
        if not self._sqlite:
            return
        busy = True
        with suppress(SQLAlchemyError), self._writing, self._engine.connect() as connection:
            busy = bool(connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar())
        if busy:
            logger.warning("Deleted pages stay in the store's log, since it is busy")

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[Connection]:
        # SQLite has one writer, and polls for its turn. A run of short writes would never let go.
        turn = self._writing if write and self._sqlite else nullcontext()
        with turn, self._engine.connect() as connection:
            if self._sqlite:  # a transaction that began by reading could not wait for the lock
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif not write:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection
            connection.commit()

    def _prepare(self) -> None:
        with self._transaction(write=True) as connection:
            if not self._sqlite:
                connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            migrations.migrate(connection)
            # A store that cannot be written opens, and would then fail every turn.
            connection.execute(schema.versions.update().values(version=schema.versions.c.version))
        if self._sqlite:
            self._start_log()

    def _start_log(self) -> None:
        """SQLite does not wait for this lock, which a process that is starting too may hold."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                with self._engine.connect() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                return
            except OperationalError as error:
                if "locked" not in _reason(error) or time.monotonic() > deadline:
                    raise
            time.sleep(0.01)


def _address(url: str | None, folder: Path) -> URL:
    try:
        address = (
            make_url(url) if url else URL.create("sqlite", database=str(folder / "memories.db"))
        )
    except (ArgumentError, ValueError):
        address = URL.create("unknown")
    if address.get_backend_name() in ("postgres", "postgresql"):
        return address.set(drivername="postgresql+psycopg")
    if address.drivername != "sqlite" or address.database in (None, "", ":memory:"):
        raise StartupError("DATABASE_URL must be sqlite:///FILE or postgresql://USER@HOST/NAME")
    return address


@contextmanager
def _file_lock(path: Path) -> Iterator[bool]:
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    except OSError as error:
        raise UnavailableError(f"the memory store failed ({error.strerror}); try again") from None
    try:
        yield True
    finally:
        lock.release()
        path.unlink(missing_ok=True)


def _sqlite(address: URL) -> Engine:
    path = Path(address.database or "")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)
    options = {"timeout": WAIT_SECONDS, "isolation_level": None}
    engine = create_engine(address, connect_args=options, hide_parameters=True, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
        if not path.stat().st_size:  # so that deleting gives the disk its space back
            connection.executescript("PRAGMA auto_vacuum = FULL")

    return engine


def _postgresql(address: URL) -> Engine:
    options = {"connect_timeout": WAIT_SECONDS, "tcp_user_timeout": 6000 * WAIT_SECONDS}
    engine = create_engine(
        address,
        connect_args=options,
        hide_parameters=True,
        pool_pre_ping=True,
        max_overflow=MOST_OVERFLOW,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        connection.execute(f"SET lock_timeout = '{WAIT_SECONDS}s'")
        connection.commit()

    return engine


def _reason(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


class Reserve:
    """A file beside a SQLite store. Deleting needs room, since it goes through the store's log."""

    def __init__(self, store: Path, size: int) -> None:
        self._path, self._size = store.with_name(f"{store.name}-reserve"), size

    def release_if_needed(self) -> None:
        with suppress(OSError):
            if self._free() < self._size:
                self._path.unlink()

    def restore(self) -> None:
        """Make the file again, but never from more than half of the space that is left."""
        with suppress(OSError), self._path.open("ab") as file:
            have = file.tell()
            wanted = min(self._size, (self._free() + have) // 2)
            block = os.urandom(_BLOCK)  # zeros would take no room on a disk that compresses
            for _ in range((wanted - have) // _BLOCK):
                file.write(block)

    def _free(self) -> int:
        return shutil.disk_usage(self._path.parent).free
