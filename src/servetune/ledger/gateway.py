"""The only code that touches the database."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import sqlalchemy as sa
from filelock import FileLock
from pydantic import BaseModel, ValidationError
from pydantic_core import PydanticSerializationError

from servetune.errors import LedgerError
from servetune.ledger.schema import entries, sessions, upgrade

log = logging.getLogger(__name__)
R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class Topic(Generic[R]):
    """One kind of entry. Within a session and a topic, the latest entry under a key stands."""

    name: str
    record: type[R]


class Ledger:
    """A workspace's ledger: `ledger.db` in its folder, or the database that SERVETUNE_LEDGER_URL names."""

    def __init__(self, folder: Path) -> None:
        url = os.environ.get("SERVETUNE_LEDGER_URL") or sa.URL.create("sqlite", database=str(folder / "ledger.db"))
        self._engine = _engine(url)
        with FileLock(folder / "ledger.lock"), self._transaction() as connection:
            upgrade(connection)

    def books(self) -> list["Book"]:
        """One for each session, oldest first."""
        with self._transaction() as connection:
            names = connection.scalars(sa.select(sessions.c.id).order_by(sessions.c.started_at))
            return [Book(self, session) for session in names]

    def begin(self, session: str) -> "Book":
        with self._transaction() as connection:
            if connection.scalar(sa.select(sessions.c.id).where(sessions.c.id == session)) is None:
                connection.execute(sessions.insert().values(id=session, started_at=time.time()))
        return Book(self, session)

    def across(self, topic: Topic[R], until: float | None = None) -> dict[str, dict[str, R]]:
        """By session and then by key, in one query. A session without such entries is absent."""
        return self._read(topic, _written(topic, until))

    def close(self) -> None:
        self._engine.dispose()

    def _read(self, topic: Topic[R], where: sa.ColumnElement[bool]) -> dict[str, dict[str, R]]:
        query = sa.select(entries.c.session, entries.c.key, entries.c.body).where(where)
        with self._transaction() as connection:
            rows = connection.execute(query.order_by(entries.c.number)).all()
        records: dict[str, dict[str, R]] = {}
        for (session, key), body in {(session, key): body for session, key, body in rows}.items():
            try:
                records.setdefault(session, {})[key] = topic.record.model_validate_json(body)
            except ValidationError as error:
                log.warning("The ledger's %s %r is unreadable: %s", topic.name, key, error.errors()[0]["msg"])
        return records

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            raise LedgerError(f"the ledger {self._engine.url}: {error.orig}") from error


class Book:
    """One session's part of the ledger. Nothing is written but through one, and no read is cached."""

    def __init__(self, ledger: Ledger, session: str, until: float | None = None) -> None:
        """Entries that were written after `until` are not read."""
        self.ledger, self.session, self._until = ledger, session, until
        self._deferred: list[dict[str, object]] = []
        self._lock = threading.RLock()

    def add(self, topic: Topic[R], record: R, key: str = "") -> None:
        """Commits the record, in one transaction with all that were deferred."""
        with self._lock:
            self._deferred.append(self._row(topic, record, key))
            self._flush()

    def defer(self, topic: Topic[R], record: R, key: str = "") -> None:
        """For what a replay would write again, since a commit waits for the disk. A bad record is left out."""
        try:
            with self._lock:
                self._deferred.append(self._row(topic, record, key))
        except PydanticSerializationError as error:
            log.warning("The %s %r cannot be stored: %s", topic.name, key, error)

    def all(self, topic: Topic[R]) -> dict[str, R]:
        """By key, in the order in which the keys first came."""
        return self.ledger._read(topic, self._scope(topic)).get(self.session, {})

    def get(self, topic: Topic[R], key: str = "") -> R | None:
        found = self.ledger._read(topic, self._scope(topic) & (entries.c.key == _storable(key)))
        return found.get(self.session, {}).get(_storable(key))

    def once(self, topic: Topic[R], make: Callable[[], R], key: str = "") -> R:
        """The record under a key, made the first time. This is what lets a resumed session replay itself."""
        if (record := self.get(topic, key)) is None:
            self.add(topic, record := make(), key)
        return record

    def _scope(self, topic: Topic[R]) -> sa.ColumnElement[bool]:
        """What a read may see, which includes what was deferred."""
        with self._lock:
            if any(row["topic"] == topic.name for row in self._deferred):
                self._flush()
        return (entries.c.session == self.session) & _written(topic, self._until)

    def _row(self, topic: Topic[R], record: R, key: str) -> dict[str, object]:
        body = record.model_dump_json()
        return {"session": self.session, "topic": topic.name, "key": _storable(key), "at": time.time(), "body": body}

    def _flush(self) -> None:
        with self.ledger._transaction() as connection:
            connection.execute(entries.insert(), self._deferred)
        self._deferred.clear()


def _written(topic: Topic[R], until: float | None) -> sa.ColumnElement[bool]:
    return (entries.c.topic == topic.name) & (sa.true() if until is None else entries.c.at <= until)


def _storable(key: str) -> str:
    return key.replace("\0", "\\0")


def _engine(url: str | sa.URL) -> sa.Engine:
    try:
        parsed = sa.make_url(url)
        if parsed.get_backend_name() == "sqlite":
            return _sqlite(parsed)
        return sa.create_engine(parsed.set(drivername="postgresql+psycopg"), pool_pre_ping=True)
    except (sa.exc.ArgumentError, ImportError) as error:
        raise LedgerError(
            "SERVETUNE_LEDGER_URL must be a postgresql:// URL, with servetune's `postgres` extra installed"
        ) from error


def _sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(url, connect_args={"timeout": 60, "isolation_level": None})
    # sqlite3 leaves DDL outside its own transactions, and a migration killed half-way must roll back.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine
