"""The queue table, version 1, and every statement on it.

A row is waiting once `available_at` has come, and in flight until `leased_until`. A claim writes a
fresh `lease_token`, and only the holder of that token may settle or extend it. After a dot, the
token counts the leases that lapsed before it. Times are milliseconds on the database's clock, so
that workers' clocks do not matter.
"""

from collections.abc import Sequence
from math import ceil, inf
from secrets import token_hex
from typing import Any

from messenger.transport import Counts, Delivery, Packet, Position, Sieve
from messenger_transports import stored_headers
from messenger_transports.batches import batches
from messenger_transports.sql.database import Dialect, SqlCursor

Row = tuple[str, str, str, bytes, int]
"""What a send writes: queue, message id, headers, body, and delay in milliseconds."""

_BYTES_A_STATEMENT = 1024 * 1024
# Rows that one statement searches, so that sends get their turn on the connection.
_WINDOW = 4000


class QueueTable:
    """Each method is the body of one transaction."""

    rows_a_statement = 100
    claims_alone = False
    """Whether a claim is one statement, and so needs no transaction."""

    def __init__(self, name: str, dialect: Dialect, lease: float) -> None:
        self._name = name
        self._in_order = f"{name} {dialect.in_order.format(table=name)}"
        self._insert = f"INSERT INTO {name} (queue, message_id, headers, body, available_at)"
        self._dialect = dialect
        self._now = dialect.now
        self._lease_ms = ceil(lease * 1000)
        self._is_ready = f"available_at <= {dialect.now} AND leased_until <= {dialect.now}"

    def insert(self, packets: Sequence[Packet], default_queue: str, cursor: SqlCursor) -> None:
        rows = [
            (
                packet.queue or default_queue,
                packet.id,
                stored_headers.dump(packet.headers).decode(),
                packet.body,
                _delay_ms(packet.delay),
            )
            for packet in packets
        ]
        for batch in batches(
            rows,
            lambda row: len(row[3]),
            most_items=self.rows_a_statement,
            most_bytes=_BYTES_A_STATEMENT,
        ):
            self._insert_rows(batch, cursor)

    def _insert_rows(self, rows: Sequence[Row], cursor: SqlCursor) -> None:
        cursor.execute(
            f"{self._insert} VALUES " + ", ".join([f"(?, ?, ?, ?, {self._now} + ?)"] * len(rows)),
            [value for row in rows for value in row],
        )

    def next_due(self, queue: str, cursor: SqlCursor) -> float:
        """Seconds until a message that nobody holds is ready. It only reads."""
        cursor.execute(
            f"SELECT available_at - {self._now} FROM {self._in_order} "
            f"WHERE queue = ? AND leased_until <= {self._now} ORDER BY available_at, id LIMIT 1",
            (queue,),
        )
        rows = cursor.fetchall()
        return float(rows[0][0]) / 1000 if rows else inf

    def claim(self, queue: str, limit: int, cursor: SqlCursor) -> list[Delivery]:
        cursor.execute(
            "SELECT id, message_id, headers, body, lease_token, available_at "
            f"FROM {self._in_order} "
            f"WHERE queue = ? AND {self._is_ready} "
            f"ORDER BY available_at, id LIMIT ? {self._dialect.lock_rows}",
            (queue, limit),
        )
        fresh = token_hex(8)
        deliveries = []
        for row in cursor.fetchall():
            returns = int(row[4].partition(".")[2] or 0) + 1 if row[4] else 0
            deliveries.append(delivery_of(row, f"{fresh}.{returns}" if returns else fresh, returns))
        lease = f"leased_until = {self._now} + {self._lease_ms}, lease_token = ?"
        for token, ids in _by_token(deliveries).items():
            self._for_rows(cursor, f"UPDATE {self._name} SET {lease} WHERE", (token,), ids)
        return deliveries

    def delete(self, deliveries: Sequence[Delivery], cursor: SqlCursor) -> None:
        self._for_held(cursor, f"DELETE FROM {self._name}", deliveries)

    def release(self, deliveries: Sequence[Delivery], cursor: SqlCursor) -> None:
        free = "leased_until = 0, lease_token = ''"
        self._for_held(cursor, f"UPDATE {self._name} SET {free}", deliveries)

    def extend(self, deliveries: Sequence[Delivery], cursor: SqlCursor) -> None:
        statement = f"UPDATE {self._name} SET leased_until = {self._now} + {self._lease_ms}"
        if self._for_held(cursor, statement, deliveries) < len(deliveries):
            for delivery in deliveries:
                delivery.lost = not self._for_held(cursor, statement, [delivery])

    def count(self, queue: str, cursor: SqlCursor) -> Counts:
        cursor.execute(
            f"SELECT COUNT(*), COUNT(CASE WHEN available_at > {self._now} THEN 1 END), "
            f"COUNT(CASE WHEN leased_until > {self._now} THEN 1 END), "
            # A row that was written by hand may not say when.
            f"{self._now} - MIN(CASE WHEN {self._is_ready} THEN NULLIF(available_at, 0) END) "
            f"FROM {self._name} WHERE queue = ?",
            (queue,),
        )
        [(total, delayed, in_flight, age_ms)] = cursor.fetchall()
        oldest = None if age_ms is None else float(age_ms) / 1000
        return Counts(total - delayed - in_flight, delayed, in_flight, oldest)

    def purge_some(self, queue: str, cursor: SqlCursor) -> int:
        """A few at a time, so that no transaction is long however large the queue."""
        cursor.execute(
            f"SELECT id FROM {self._in_order} WHERE queue = ? AND leased_until <= {self._now} "
            f"ORDER BY available_at, id LIMIT 5000 {self._dialect.lock_rows}",
            (queue,),
        )
        ids = [row_id for (row_id,) in cursor.fetchall()]
        return self._for_rows(cursor, f"DELETE FROM {self._name} WHERE", (), ids)

    def last_id(self, cursor: SqlCursor) -> int:
        cursor.execute(f"SELECT MAX(id) FROM {self._name}")
        return cursor.fetchall()[0][0] or 0

    def page(
        self, queue: str, sieve: Sieve, last_id: int, limit: int, cursor: SqlCursor
    ) -> tuple[dict[Delivery, Position], Position | None]:
        """The ready rows that pass among the next few thousand, and how far that has looked."""
        beyond, way = ("<", "DESC") if sieve.newest_first else (">", "ASC")
        order = f"ORDER BY available_at {way}, id {way}"
        rest = f"FROM {self._in_order} WHERE queue = ?"
        values: list[Any] = [queue]
        if sieve.after:
            rest += f" AND available_at {beyond}= ? AND (available_at {beyond} ? OR id {beyond} ?)"
            values += (sieve.after[0], *sieve.after)
        edge = None
        if sieve.ids or sieve.words:
            cursor.execute(
                f"SELECT available_at, id {rest} {order} LIMIT 1 OFFSET {_WINDOW}", values
            )
            if edge := next(map(tuple, cursor.fetchall()), None):
                rest += f" AND ? {beyond}= available_at"
                values.append(edge[0])
        passes, needles = self._passes(sieve)
        cursor.execute(
            f"SELECT id, message_id, headers, body, lease_token, available_at {rest} "
            f"AND id <= ? AND {self._is_ready} AND {passes} {order} LIMIT ?",
            (*values, last_id, *needles, limit),
        )
        found = {delivery_of(row, token=row[4]): (row[5], row[0]) for row in cursor.fetchall()}
        ends = [*list(found.values())[-1:], *([edge] if edge else [])]
        if len(found) == limit:
            return found, ends[0]
        return found, edge and (min if sieve.newest_first else max)(ends)

    def _passes(self, sieve: Sieve) -> tuple[str, list[str]]:
        tests = [f"message_id IN ({', '.join('?' * len(sieve.ids))})"] if sieve.ids else []
        needles = list(sieve.ids)
        id, headers = map(self._dialect.lowered.format, ("message_id", "headers"))
        for word in sieve.words:
            tests.append(f"({id} LIKE ? OR {self._dialect.body_matches} OR {headers} LIKE ?)")
            whole = self._dialect.whole_word.format(word.replace(".", "[.]"))
            needles += (f"%{word}%", whole, f"%{word}%")
        return f"(COALESCE(message_id, '') = '' OR {' AND '.join(tests) or '1 = 1'})", needles

    def _for_held(self, cursor: SqlCursor, statement: str, deliveries: Sequence[Delivery]) -> int:
        return sum(
            self._for_rows(cursor, f"{statement} WHERE lease_token = ? AND", (token,), ids)
            for token, ids in _by_token(deliveries).items()
        )

    def _for_rows(
        self, cursor: SqlCursor, start: str, parameters: Sequence[Any], ids: Sequence[int]
    ) -> int:
        if not ids:
            return 0
        cursor.execute(f"{start} id IN ({', '.join('?' * len(ids))})", (*parameters, *ids))
        return cursor.rowcount


def _by_token(deliveries: Sequence[Delivery]) -> dict[str, list[int]]:
    by_token: dict[str, list[int]] = {}
    for row_id, token, _ in (delivery.receipt for delivery in deliveries):
        by_token.setdefault(token, []).append(row_id)
    return by_token


def _delay_ms(delay: float) -> int:
    # The clock is read rounded down, so it takes one more millisecond never to be early.
    return ceil(delay * 1000) + 1 if delay else 0


class _Row(Delivery):
    __slots__ = ()

    def ready_at(self) -> float | None:
        milliseconds = self.receipt[2]  # A row that was written by hand may not say when.
        return milliseconds / 1000 if milliseconds and isinstance(milliseconds, int) else None


def delivery_of(row: Sequence[Any], token: str, returns: int = 0) -> Delivery:
    """A row written by hand may hold anything. It is still handed on, to be parked."""
    row_id, message_id, headers_text, body = row[:4]
    body = body if isinstance(body, bytes) else str(body).encode()
    receipt = (row_id, token, row[5])
    return _Row(message_id or None, body, stored_headers.load(headers_text), receipt, returns)
