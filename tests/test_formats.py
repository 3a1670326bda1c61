"""What version 1 stored of chains, batches, the cache and the outbox still opens whole.

The file was written once, by the code of that version. It must never be written again.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from messenger import Context, Message, handler


class Part(Message, name="part"):
    text: str


def test_workflows_and_outbox_rows_of_version_1_run_to_their_end(make_bus, tmp_path):
    seen = []

    @handler
    def note(part: Part, context: Context):
        seen.append((part.text, context.batch and context.batch.name, context.correlation_id))

    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript((Path(__file__).parent / "formats/workflows_v1.sql").read_text())
    dsn = f"sqlite:///{tmp_path}/shop.db"
    bus = make_bus(note, dsn=dsn, name="shop", outbox=dsn)

    batch = bus.find_batch("import")
    assert (batch.total, batch.succeeded, batch.failed, batch.pending) == (3, 1, 1, 1)
    assert (bus.cache.get("parts"), bus.cache.get("count")) == ([Part(text="cached"), None], 7)
    assert bus.failed.retry(batch="import").replayed
    bus.consume(stop_when_empty=True, time_limit=30)

    assert sorted(seen) == [
        ("committed", None, "order"),
        ("first step", None, "chain"),
        ("inner member", "inner", "chain"),
        ("last step", None, "chain"),
        ("member 2", "rows", "import"),
        ("member 3", "rows", "import"),
        ("then", "rows", "import"),
    ]
    assert bus.find_batch("import").succeeded == 3
