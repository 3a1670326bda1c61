"""Idle blocking connections, kept for the next caller on any thread."""

from collections.abc import Callable
from time import monotonic

# A firewall may forget an idle connection without telling either end.
_TRUSTED_FOR = 5.0
PING_TIMEOUT = 1.0


class IdleConnections[C]:
    """Each is checked before it is used, since a write cannot be tried again afterwards."""

    def __init__(self, is_alive: Callable[[C, bool], bool], close: Callable[[C], None]) -> None:
        """`is_alive` is told whether to spend a round trip on making sure."""
        self._is_alive = is_alive
        self._close = close
        self._idle: list[tuple[C, float]] = []

    def take(self) -> C | None:
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        is_alive = False
        try:
            is_alive = self._is_alive(connection, monotonic() - since > _TRUSTED_FOR)
        finally:
            if not is_alive:
                self._close(connection)
                self.clear()  # The others have been idle for longer still.
        return connection if is_alive else None

    def keep(self, connection: C) -> None:
        self._idle.append((connection, monotonic()))

    def clear(self) -> None:
        while True:
            try:
                connection, _ = self._idle.pop()
            except IndexError:
                return
            self._close(connection)
