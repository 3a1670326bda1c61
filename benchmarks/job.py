"""What a measured process is to do. It reads this from its environment."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

VARIABLE = "MESSENGER_BENCH_JOB"

SERVERS = {
    "rabbitmq": ("MESSENGER_BENCH_AMQP_URL", "amqp://guest:guest@localhost/%2f"),
    "redis": ("MESSENGER_BENCH_REDIS_URL", "redis://127.0.0.1:6379/0"),
    "postgres": ("MESSENGER_BENCH_POSTGRES_URL", "postgresql://127.0.0.1/test"),
    "mysql": ("MESSENGER_BENCH_MYSQL_URL", "mysql://root@127.0.0.1/test"),
}
TITLES = {
    "rabbitmq": "RabbitMQ",
    "redis": "Redis",
    "postgres": "PostgreSQL",
    "mysql": "MySQL",
    "sqlite": "SQLite",
}


@dataclass
class Job:
    backend: str
    count: int
    system: str = "messenger"
    handler: str = "async"
    payload: int = 100
    """About how many bytes of JSON."""
    nested: bool = False
    paced: bool = False
    """The orders trickle in, and the tally keeps how long each took to arrive."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Top-level keys that replace those of our YAML file."""

    # The harness fills in the rest.
    name: str = ""
    folder: str = ""
    queue_type: str = "quorum"
    knobs: dict[str, int] = field(default_factory=dict)
    profile: str = ""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    @property
    def url(self) -> str:
        if self.backend == "sqlite":
            return f"sqlite:///{self.file('queue.db')}"
        return os.environ.get(*SERVERS[self.backend]) if self.backend else "in-memory://"

    @property
    def queue(self) -> str:
        return f"{self.name}.orders"

    def file(self, name: str) -> Path:
        return Path(self.folder, name)

    def knob(self, name: str, best: int) -> int:
        """A peer's setting, which `--set` overrides."""
        return self.knobs.get(name, best)

    def transport(self) -> dict[str, Any]:
        """Our transport's settings: the defaults, apart from a table of the trial's own."""
        options = {
            "rabbitmq": {"queue_type": self.queue_type},
            "postgres": {"table_name": self.name},
            "mysql": {"table_name": self.name},
        }
        return {"dsn": self.url, "options": options.get(self.backend, {})}
