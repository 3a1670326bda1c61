"""The DSN and `options` of a Redis transport, and the keys that they lead to."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pydantic import Field

from messenger.transport import TransportConfig, TransportOptions
from messenger.units import Seconds


class RedisOptions(TransportOptions):
    stream: str | None = None
    """A stream to publish to. Each queue is then a group on it."""
    group: str | None = None
    """Symfony's way to name the one queue."""
    dbindex: int = Field(default=0, ge=0)
    password: str | None = Field(default=None, repr=False)
    sentinel_master: str | None = None
    sentinel_password: str | None = Field(default=None, repr=False)
    cluster: bool = False
    redeliver_timeout: Seconds | None = Field(default=None, gt=0)
    """Symfony's name for `lease`."""
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    verify: bool = True


class DsnPath(NamedTuple):
    database: int
    stream: str | None
    group: str


def read_path(config: TransportConfig, options: RedisOptions) -> DsnPath:
    """It is a database's number, or Symfony's /stream/group."""
    if not config.dsn.host and config.dsn.path.count("/") > 1:
        raise config.error("Unix sockets are not supported; give a host and port", "dsn")
    first, group, *_ = [*map(unquote, config.dsn.path.split("/")[1:]), "", ""]
    return DsnPath(
        database=int(first) if first.isdecimal() else options.dbindex,
        stream=options.stream or (None if first.isdecimal() else first),
        group=group or options.group or "",
    )


class Stream(NamedTuple):
    key: str
    delayed: str
    is_shared: bool = False


class Layout:
    """Format version 1. All the keys of a queue hash to one slot, so that a script may use them."""

    def __init__(self, config: TransportConfig, options: RedisOptions) -> None:
        _, stream, group = read_path(config, options)
        if options.queues is None and not group:
            config.require_app_name()
        self.queues = [group] if group else config.queue_names(options)
        if any(brace in name for name in (*self.queues, stream or "") for brace in "{}"):
            raise config.error("a stream's or queue's name cannot hold { or }", "options")
        self._tag = stream
        # Symfony's usual DSN ends in /messages. Shared, it would mix all the transports on it.
        is_shared = bool(options.stream or group or not self.queues)
        self.shared = (
            Stream(stream, f"{{{stream}}}:delayed", True) if stream and is_shared else None
        )
        if not self.shared and not self.queues:
            raise config.error("with no queues, it needs a `stream` to publish to", "options")

    def own(self, queue: str) -> Stream:
        """Where a message goes that is for this queue alone."""
        if self._tag:
            return Stream(f"{{{self._tag}}}:{queue}", f"{{{self._tag}}}:{queue}:delayed")
        return Stream(queue, f"{{{queue}}}:delayed")

    def sources(self, queue: str) -> list[Stream]:
        """Its own first, so that a retry does not wait behind a backlog."""
        is_subscriber = queue in self.queues
        return [self.own(queue), *([self.shared] if self.shared and is_subscriber else [])]

    def destination(self, queue: str | None) -> Stream:
        return self.own(queue) if queue else self.shared or self.own(self.queues[0])
