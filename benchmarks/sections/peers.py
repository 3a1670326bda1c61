"""RabbitMQ and Redis, against Dramatiq, Celery, Taskiq and FastStream. About 4 minutes."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.rates import Row, compare

ROWS = (
    ("Consume, `async def` handler", "consume-async", ("consume-async", "consume-blocking")),
    ("Consume, blocking handler", "consume-blocking", ("consume-blocking",)),
    ("`adispatch` from 90 tasks", "publish-tasks", ("publish-tasks", "publish-singly")),
    ("`dispatch_many`", "publish-many", ("publish-singly", "publish-threads")),
    ("One blocking `dispatch` at a time", "publish-singly", ("publish-singly",)),
)
TARGETS = {"rabbitmq": (2, 1.7, 1.8, 3, 0.95), "redis": (5, 3, 3, 5, 1)}


def run(bench: Bench) -> Iterator[str]:
    for backend, targets in TARGETS.items():
        rows = (Row(*row, target) for row, target in zip(ROWS, targets, strict=True))
        yield compare(bench, backend, rows)
