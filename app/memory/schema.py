"""The store's tables, and the migrations that bring an older store up to them."""

from collections.abc import Callable, Sequence

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Double,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    UniqueConstraint,
    inspect,
    select,
)

from ..errors import StartupError

# Each takes a store from one version to the next, starting at 1. Only ever append.
MIGRATIONS: Sequence[Callable[[Connection], None]] = ()

_metadata = MetaData()
versions = Table("tokenmill_schema", _metadata, Column("version", Integer, nullable=False))
memories = Table(
    "tokenmill_memories",
    _metadata,
    Column("key", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("owner", String, nullable=False),
    # Bytewise order, as in SQLite, so that pages are alike in both.
    Column("name", String().with_variant(String(collation="C"), "postgresql"), nullable=False),
    Column("model", String, nullable=False),
    Column("fingerprint", String, nullable=False),
    Column("memory_size", Integer, nullable=False),
    Column("hidden_size", Integer, nullable=False),
    Column("revision", BigInteger, nullable=False),  # counts turns
    Column("episodes", Integer, nullable=False),
    Column("terms", BigInteger, nullable=False),  # over all episodes, for BM25's mean length
    Column("updated", Double, nullable=False),
    Column("state", LargeBinary, nullable=False),  # safetensors
    UniqueConstraint("owner", "name"),
    sqlite_autoincrement=True,  # a write must never mistake a new memory for a deleted one
)
episodes = Table(
    "tokenmill_episodes",
    _metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # higher is newer
    Column("digest", LargeBinary, nullable=False),
    Column("text", LargeBinary, nullable=False),  # UTF-8, since PostgreSQL's text has no NUL
    UniqueConstraint("memory", "digest"),
)
postings = Table(
    "tokenmill_postings",
    _metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("term", String, primary_key=True),
    Column("episode", BigInteger, primary_key=True),
    Column("uses", Integer, nullable=False),
    Column("length", Integer, nullable=False),  # of the episode, in terms
    sqlite_with_rowid=False,
)


def stored_version(connection: Connection) -> int:
    """The store's version, or 0 if it is empty. A store that is too new is refused untouched."""
    if not inspect(connection).has_table(versions.name):
        return 0
    version: int = connection.execute(select(versions.c.version)).scalar_one()
    if version > len(MIGRATIONS) + 1:
        raise StartupError(
            f"the memory store has format {version}, and this tokenmill reads up to "
            f"{len(MIGRATIONS) + 1}; upgrade tokenmill, or choose another DATA_DIR or DATABASE_URL"
        )
    return version


def migrate(connection: Connection) -> None:
    """Bring a store up to date, in a transaction that the caller has made exclusive."""
    if not (version := stored_version(connection)):
        _metadata.create_all(connection)
        connection.execute(versions.insert().values(version=len(MIGRATIONS) + 1))
        return
    for migration in MIGRATIONS[version - 1 :]:
        migration(connection)
        connection.execute(versions.update().values(version=versions.c.version + 1))
