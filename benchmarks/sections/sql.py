"""PostgreSQL against PgQueuer, and SQLite against Huey. About half a minute."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.rates import Row, compare


def run(bench: Bench) -> Iterator[str]:
    label, case = "Consume, `async def` handler", "consume-async"
    yield compare(bench, "postgres", [Row(label, case, (case,), 1.3)])
    label, case = "Consume, blocking handler", "consume-blocking"
    yield compare(bench, "sqlite", [Row(label, case, (case,), 5)])
