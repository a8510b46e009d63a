"""The store's tables. A change to them needs an entry in `migrations`."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    UniqueConstraint,
)

metadata = MetaData()
versions = Table("tokenmill_schema", metadata, Column("version", Integer, nullable=False))
memories = Table(
    "tokenmill_memories",
    metadata,
    Column("key", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("owner", String, nullable=False),
    # Bytewise order, as in SQLite, so that pages are alike in both.
    Column("name", String().with_variant(String(collation="C"), "postgresql"), nullable=False),
    Column("model", String, nullable=False),  # the last to write, with its shape
    Column("memory_size", Integer, nullable=False),
    Column("hidden_size", Integer, nullable=False),
    Column("revision", BigInteger, nullable=False),  # counts turns
    Column("episodes", Integer, nullable=False),
    Column("updated", Double, nullable=False),
    Column("last_episode", BigInteger, nullable=False),  # so that no number is given twice
    UniqueConstraint("owner", "name"),
    sqlite_autoincrement=True,  # a write must never mistake a new memory for a deleted one
)
spent = Table(
    "tokenmill_spent",
    metadata,
    Column("owner", String, primary_key=True),
    Column("bucket", Integer, primary_key=True),  # of a memory's name
    Column("last_episode", BigInteger, nullable=False),  # of its deleted and replaced memories
)
episodes = Table(
    "tokenmill_episodes",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # its id; higher is newer
    Column("digest", LargeBinary, nullable=False),
    Column("text", LargeBinary, nullable=False),  # UTF-8, since PostgreSQL's text has no NUL
    Column("created", Double, nullable=False),
    # The rest is as in `Episode`.
    Column("kind", String, nullable=False),
    Column("message", BigInteger, nullable=False),
    Column("context", BigInteger),
    Column("pending", Boolean, nullable=False),
    Column("hidden", Boolean, nullable=False),
    Index("tokenmill_episodes_by_digest", "memory", "digest"),
)
corrections = Table(
    "tokenmill_corrections",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("earlier", BigInteger, primary_key=True),
    Column("later", BigInteger, primary_key=True),
    Column("certain", Boolean, nullable=False),
)
postings = Table(
    "tokenmill_postings",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("term", String, primary_key=True),
    Column("episode", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)
vectors = Table(
    "tokenmill_vectors",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("encoder", String, primary_key=True),  # its fingerprint
    Column("block", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),  # int8 [BLOCK, width]
)
matrices = Table(
    "tokenmill_matrices",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("learner", String, primary_key=True),
    Column("part", String, primary_key=True),  # "matrix" or "momentum"
    Column("data", LargeBinary, nullable=False),  # float32 [memory_size, hidden]
)
slot_groups = Table(
    "tokenmill_lessons",
    metadata,
    Column("memory", BigInteger, primary_key=True),
    Column("learner", String, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # higher is newer
    Column("digests", LargeBinary, nullable=False),  # of the episodes that it was learned from
    Column("tokens", LargeBinary, nullable=False),  # int32 [slots]
    Column("keys", LargeBinary, nullable=False),  # int8 [slots, hidden]
)
