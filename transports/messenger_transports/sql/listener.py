"""Hearing from PostgreSQL that a queue has a new message, sooner than the next poll would."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import psycopg

from messenger.errors import TransportError
from messenger.threads import ThreadPool
from messenger_transports.patience import REPLY_TIMEOUT
from messenger_transports.sql.server import ServerDatabase, Session
from messenger_transports.sql.watchdog import watchdog

_RETRY_INTERVAL = 2.0


def _payload(queue: str) -> str:
    """Not the name itself, which could not safely be written into a statement."""
    return f"{crc32(queue.encode()):x}"


def announcement(table: str, queues: set[str]) -> str:
    return "; ".join(f"NOTIFY {table}_news, '{_payload(queue)}'" for queue in queues)


class Listener:
    """One connection for all of a transport's receivers. It is only ever a hint."""

    def __init__(self, database: ServerDatabase, table: str) -> None:
        self._database = database
        self._table = table
        self._events: WeakKeyDictionary[asyncio.Event, str] = WeakKeyDictionary()
        self._session: Session | None = None
        self._opening: asyncio.Task[None] | None = None
        self._open_after = 0.0
        self._losses = 0

    def listen(self, queue: str, news: asyncio.Event) -> bool:
        if news not in self._events:
            self._events[news] = _payload(queue)
        if self._losses != self._database.losses:  # Ours never speaks, so it would not find out.
            self._losses = self._database.losses
            self.hang_up()
        is_possible = not self._database.is_pooled  # A pooler breaks LISTEN without an error.
        if is_possible and not (self._session or self._opening) and monotonic() > self._open_after:
            self._opening = asyncio.create_task(self._open())
        return self._session is not None

    def hang_up(self) -> None:
        if self._opening:
            self._opening.cancel()
        if session := self._session:
            asyncio.get_running_loop().remove_reader(session.link.fileno())
            session.close()
        self._session = self._opening = None

    async def _open(self) -> None:
        loop = asyncio.get_running_loop()
        with closing(ThreadPool(1, "messenger-listen")) as thread, suppress(TransportError):
            self._session = session = await thread.run(self._connect)
            if session:
                loop.add_reader(session.link.fileno(), self._read, session.connection.pgconn)
                self._wake(lambda _: True)  # For whatever was sent while nobody listened.
        self._opening, self._open_after = None, monotonic() + _RETRY_INTERVAL

    def _connect(self) -> Session | None:
        session = self._database.open(monotonic() + REPLY_TIMEOUT)
        try:
            session.cursor.execute(f"LISTEN {self._table}_news")
        except psycopg.Error:
            session.close()
            return None
        watchdog.forget(session.link)
        return session

    def _read(self, connection: Any) -> None:
        try:
            connection.consume_input()
        except psycopg.Error:
            self.hang_up()
            return
        heard = {
            notice.extra.decode(errors="replace") for notice in iter(connection.notifies, None)
        }
        self._wake(heard.__contains__)

    def _wake(self, is_meant: Callable[[str], bool]) -> None:
        for news, payload in self._events.items():
            if is_meant(payload):
                news.set()
