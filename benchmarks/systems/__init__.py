"""The systems under test. Each is a module here, which only a measured process imports.

It has `work()`, which runs a worker that passes each validated order to `workload.handled`. A
blocking one has `send(order)` and `send_many(orders)`; an asyncio one has `connect()`,
`asend(order)` and `disconnect()`.
"""

from importlib.metadata import version
from typing import NamedTuple


class System(NamedTuple):
    title: str
    backends: tuple[str, ...]
    handlers: tuple[str, ...]
    """The kinds that it runs, its quickest first."""
    ways: tuple[str, ...] = ()
    """The functions of `publishing` to time."""


_BROKERS = ("rabbitmq", "redis")
_BOTH = ("async", "blocking")

SYSTEMS = {
    "messenger": System(
        "Messenger", (*_BROKERS, "postgres", "sqlite"), _BOTH, ("tasks", "many", "singly")
    ),
    "dramatiq": System("Dramatiq", _BROKERS, ("blocking",), ("threads", "singly")),
    "celery": System("Celery", _BROKERS, ("blocking",), ("threads", "singly")),
    "taskiq": System("Taskiq", _BROKERS, _BOTH, ("tasks",)),
    "faststream": System("FastStream", _BROKERS, _BOTH, ("tasks",)),
    "pgqueuer": System("PgQueuer", ("postgres",), ("async",)),
    "huey": System("Huey", ("sqlite",), ("blocking",)),
}


def on(backend: str) -> dict[str, System]:
    return {name: system for name, system in SYSTEMS.items() if backend in system.backends}


def heading(name: str) -> str:
    title = SYSTEMS[name].title
    return title if name == "messenger" else f"{title} {version(name)}"
