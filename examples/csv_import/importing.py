"""Each row of a CSV file is a member of one batch."""

import csv
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from messenger import Batch, Context, Message, Unrecoverable, handler


class ImportRow(Message, name="csv.import_row"):
    database: Path
    line: int
    name: str
    email: str


class Report(Message, name="csv.report"):
    database: Path


def import_of(file: Path, database: Path) -> Batch:
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("CREATE TABLE IF NOT EXISTS people (email TEXT PRIMARY KEY, name TEXT)")
    report = Report(database=database)
    return Batch(_rows(file, database), name=file.name, allow_failures=True, finally_=report)


def _rows(file: Path, database: Path) -> Iterator[ImportRow]:
    """A generator, so that the file is never in memory."""
    with file.open(newline="", encoding="utf-8-sig") as lines:
        reader = csv.DictReader(lines, restval="")
        for row in reader:
            yield ImportRow(
                database=database, line=reader.line_num, name=row["name"], email=row["email"]
            )


@handler(size=500)
def import_rows(rows: list[ImportRow]) -> dict[int, Exception]:
    """Many rows share a transaction. One that is delivered twice is still stored once."""
    errors = {place: _bad(row) for place, row in enumerate(rows) if "@" not in row.email}
    good = [(row.email, row.name) for place, row in enumerate(rows) if place not in errors]
    with closing(sqlite3.connect(rows[0].database)) as connection, connection:
        connection.executemany("INSERT OR REPLACE INTO people VALUES (?, ?)", good)
    return errors


def _bad(row: ImportRow) -> Exception:
    return Unrecoverable(f"Line {row.line}: {row.email!r} is not an address.")


@handler
def report(message: Report, context: Context) -> None:
    batch = context.batch
    with closing(sqlite3.connect(message.database)) as connection:
        [(people,)] = connection.execute("SELECT count(*) FROM people")
    print(
        f"{'Cancelled' if batch.cancelled else 'Done'}: {batch.succeeded:,} imported, "
        f"{batch.failed:,} failed, {batch.skipped:,} skipped. The table has {people:,} rows."
    )
