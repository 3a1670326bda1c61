"""Every statement on the outbox and the inbox. Times are milliseconds on the database's clock."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from typing import Any

from messenger import plans
from messenger.admin import Stats
from messenger.errors import ConfigurationError
from messenger.outbox.database import Cursor, OutboxDatabase
from messenger.outbox.dialects import DIALECTS, INBOX, LONGEST_NAME, OUTBOX
from messenger.plans import ChainPlan, Plan, Send

_NO_TRANSPORT = "-"
_ROWS_A_CLAIM = 1000
_BYTES_A_CLAIM = 8 * 1024 * 1024
_ROWS_AN_INSERT = 250
_BYTES_AN_INSERT = 1024 * 1024
_ROWS_A_PRUNING = 500
_LONGEST_ERROR = 2000


@dataclass(slots=True)
class Row:
    id: int
    age: float
    """In seconds, when it was claimed."""
    attempts: int
    plan: bytes


@dataclass(frozen=True)
class Stuck:
    """A row whose last try failed."""

    row: int
    transport: str
    age: float
    attempts: int
    error: str


class Outbox:
    """One application's rows. What takes a cursor runs in the caller's transaction."""

    def __init__(self, database: OutboxDatabase, app: str | None) -> None:
        if app is None and database.kind != "sqlite":
            raise ConfigurationError(
                "an outbox needs a top-level `name`, so that services that share a database "
                "do not relay each other's messages"
            )
        self.database = database
        self.diversion: Callable[[object, Plan], None] | None = None
        """A test's. It takes each plan in place of the table, with its transaction's `owner`."""
        self.dialect = dialect = DIALECTS[database.kind]
        self._app = app or ""
        self._now = now = dialect.now
        self._ours = f"FROM {OUTBOX} {dialect.in_order} WHERE app = ?"
        self._new_row = f"(?, ?, {now}, {now}, 0, ?)"
        self._admit = dialect.insert_if_absent.format(
            f"{INBOX} (id, expires_at) VALUES (?, {now} + ?)"
        )

    def write(self, cursor: Cursor, planned: Iterable[Plan]) -> None:
        rows = [(self._app, _transport_of(plan), plans.dump(Plan, plan)) for plan in planned]
        while rows:
            sizes = enumerate(len(row[2]) for row in rows[:_ROWS_AN_INSERT])
            count = len(list(_fitting(sizes, _BYTES_AN_INSERT)))
            cursor.execute(
                f"INSERT INTO {OUTBOX} (app, transport, created_at, available_at, attempts, plan) "
                f"VALUES {', '.join([self._new_row] * count)}",
                [value for row in rows[:count] for value in row],
            )
            del rows[:count]

    def mark_for(self, handler: str, id: str) -> str:
        """What says in the inbox that this handler has had this message."""
        return blake2b(repr((self._app, handler, id)).encode(), digest_size=16).hexdigest()

    def admit(self, cursor: Cursor, mark: str, keep: float) -> bool:
        """Put it in the inbox. False if it was there already."""
        cursor.execute(self._admit, (mark, int(keep * 1000)))
        return cursor.rowcount == 1

    def note_additions(self, cursor: Cursor, mark: str, additions: bytes) -> None:
        cursor.execute(f"UPDATE {INBOX} SET additions = ? WHERE id = ?", (additions, mark))

    def additions(self, cursor: Cursor, mark: str) -> bytes | None:
        """What the handler added to its chain or batch."""
        found = fetch(cursor, f"SELECT additions FROM {INBOX} WHERE id = ?", mark)
        return next((bytes(additions) for (additions,) in found if additions), None)

    def begin_writing(self, cursor: Cursor) -> None:
        """On SQLite only a write begins a transaction, and waits for the lock."""
        if self.database.kind == "sqlite":
            cursor.execute(f"DELETE FROM {OUTBOX} WHERE 1 = 0")

    def identity(self) -> list[Any]:
        return self._read(self.dialect.identity)

    def ready_transports(self) -> list[str]:
        """Those with a row to claim. It costs one look in the index for each, at any backlog."""
        statement = (
            f"SELECT transport, available_at <= {self._now} {self._ours} AND transport > ? "
            "ORDER BY transport, available_at LIMIT 1"
        )

        def look(cursor: Cursor) -> list[str]:
            ready, transport = [], ""
            while rows := fetch(cursor, statement, self._app, transport):
                [(transport, is_ready)] = rows
                ready += [transport] if is_ready else []
            return ready

        return self.database.transact(look, writes=False)

    def claim(self, transport: str, lease: float) -> list[Row]:
        """The oldest rows, which no other relay gets for `lease` seconds."""

        def take(cursor: Cursor) -> list[Row]:
            self.begin_writing(cursor)
            sizes = fetch(
                cursor,
                f"SELECT id, length(plan) {self._ours} AND transport = ? "
                f"AND available_at <= {self._now} "
                f"ORDER BY available_at, id LIMIT {_ROWS_A_CLAIM} {self.dialect.lock_rows}",
                self._app,
                transport,
            )
            if not (ids := list(_fitting(sizes, _BYTES_A_CLAIM))):
                return []
            self._postpone(ids, lease, cursor)
            columns = f"id, {self._now} - created_at, attempts, plan"
            found = fetch(cursor, f"SELECT {columns} FROM {OUTBOX} {_among(ids)} ORDER BY id")
            return [Row(id, age / 1000, tries, bytes(plan)) for id, age, tries, plan in found]

        return self.database.transact(take, writes=True)

    def renew(self, ids: Sequence[int], lease: float) -> None:
        self.database.transact(partial(self._postpone, ids, lease), writes=True)

    def settle(
        self,
        sent: Sequence[int],
        unsent: Mapping[str, Sequence[int]],
        refused: Mapping[tuple[str, float], Sequence[int]],
    ) -> None:
        """The `unsent`, by error, keep their place. The `refused`, by error and pause, wait."""
        update = f"UPDATE {OUTBOX} SET error = ?, available_at ="

        def write(cursor: Cursor) -> None:
            if sent:
                cursor.execute(f"DELETE FROM {OUTBOX} {_among(sent)}")
            for error, ids in unsent.items():
                cursor.execute(f"{update} created_at {_among(ids)}", (_storable(error),))
            for (error, pause), ids in refused.items():
                cursor.execute(
                    f"{update} {self._now} + ?, attempts = attempts + 1 {_among(ids)}",
                    (_storable(error), int(pause * 1000)),
                )

        self.database.transact(write, writes=True)

    def backlog(self) -> Stats:
        """The `failed` are those that have been refused, and will be tried again."""
        now = self._now
        [(total, refused, in_flight, oldest)] = self._read(
            "SELECT COUNT(*), COUNT(CASE WHEN attempts > 0 THEN 1 END), "
            f"COUNT(CASE WHEN attempts = 0 AND available_at > {now} THEN 1 END), "
            f"{now} - MIN(created_at) {self._ours}",
            self._app,
        )
        age = None if oldest is None else max(oldest, 0) / 1000
        return Stats(total - refused - in_flight, 0, in_flight, refused, age)

    def stuck(self, most: int) -> list[Stuck]:
        rows = self._read(
            f"SELECT id, transport, {self._now} - created_at, attempts, error {self._ours} "
            f"AND error IS NOT NULL ORDER BY id LIMIT {most:d}",
            self._app,
        )
        return [Stuck(id, to, age / 1000, tries, error) for id, to, age, tries, error in rows]

    def prune_inbox(self) -> bool:
        """Delete some of what has expired. True if there may be more."""
        expired = f"FROM {INBOX} WHERE expires_at <= {self._now}"
        ids = [id for (id,) in self._read(f"SELECT id {expired} LIMIT {_ROWS_A_PRUNING}")]
        if ids:
            statement = f"DELETE {expired} AND id IN ({', '.join('?' * len(ids))})"
            self.database.transact(lambda cursor: cursor.execute(statement, ids), writes=True)
        return len(ids) == _ROWS_A_PRUNING

    def _postpone(self, ids: Sequence[int], seconds: float, cursor: Cursor) -> None:
        cursor.execute(
            f"UPDATE {OUTBOX} SET available_at = {self._now} + {seconds * 1000:.0f} {_among(ids)}"
        )

    def _read(self, statement: str, *parameters: object) -> list[Any]:
        return self.database.transact(lambda c: fetch(c, statement, *parameters), writes=False)


def fetch(cursor: Cursor, statement: str, *parameters: object) -> list[Any]:
    cursor.execute(statement, parameters)
    return [tuple(row) for row in cursor.fetchall()]


def first_sends(plan: Plan) -> Iterator[Send]:
    """The messages that leave as soon as the plan is launched."""
    if isinstance(plan, Send):
        yield plan
    else:
        for part in plan.steps[:1] if isinstance(plan, ChainPlan) else plan.members:
            yield from first_sends(part)


def shorten_delays(plan: Plan, waited: float) -> None:
    """A delay counts from the dispatch."""
    for send in first_sends(plan):
        send.delay = max(send.delay - waited, 0)


def _transport_of(plan: Plan) -> str:
    first = next(first_sends(plan), None)
    return ",".join(first.transports if first else ())[:LONGEST_NAME] or _NO_TRANSPORT


def _fitting(sizes: Iterable[tuple[int, int]], room: int) -> Iterator[int]:
    """The first, whatever its size, and as many more as there is room for."""
    for place, (id, size) in enumerate(sizes):
        if (room := room - size) < 0 and place:
            return
        yield id


def _among(ids: Sequence[int]) -> str:
    if max(ids) - min(ids) + 1 == len(ids):  # As they usually are, and it is far quicker.
        return f"WHERE id BETWEEN {min(ids)} AND {max(ids)}"
    return f"WHERE id IN ({','.join(map(str, ids))})"


def _storable(error: str) -> str:
    return error[:_LONGEST_ERROR].replace("\0", " ")
