"""A blocking client on a thread of its own, for brokers where the connection holds the messages."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from messenger.errors import TransportUnavailable
from messenger.threads import ThreadPool
from messenger.transport import Delivery, TransportConfig

_TIMEOUT = 10.0
# A server that takes longer over one reply is given up, in time to try a new connection.
_SILENCE = 5.0


def require_one_host(config: TransportConfig) -> None:
    if config.dsn.other_hosts:
        raise config.error(
            f"{config.dsn.scheme}:// takes one host, and cannot fail over to others. Keep one, or "
            "put a load balancer in front of them",
            "dsn",
        )


class Line[C](ABC):
    """It connects when it is used and hangs up at any error, which loses what is `held`."""

    def __init__(self, name: str, errors: tuple[type[Exception], ...]) -> None:
        self.name = name
        self.held: set[Delivery] = set()
        self._errors: tuple[type[Exception], ...] = (OSError, *errors)
        self._client: C | None = None
        self._thread: ThreadPool | None = None

    @abstractmethod
    def prepare(self, client: C | None, timeout: float) -> C:
        """This client, or a new one, with its calls limited to `timeout`."""

    @abstractmethod
    def disconnect(self, client: C) -> None: ...

    async def run[T](self, work: Callable[[C], T], timeout: float = _TIMEOUT) -> T:
        self._thread = self._thread or ThreadPool(1, "messenger-line")
        return await self._thread.run(partial(self._run, work, monotonic() + timeout))

    def abandon(self, client: C) -> None:
        """After an error, when a goodbye may never be answered."""
        self.disconnect(client)

    async def close(self) -> None:
        if thread := self._thread:
            await thread.run(partial(self._hang_up, self.disconnect))
            self._thread = None
            thread.close()

    def _hang_up(self, end: Callable[[C], None]) -> None:
        client, self._client = self._client, None
        while self.held:
            self.held.pop().lost = True
        if client is not None:
            with suppress(*self._errors):
                end(client)

    def _run[T](self, work: Callable[[C], T], deadline: float) -> T:
        if (timeout := deadline - monotonic()) <= 0:
            raise TransportUnavailable(f"{self.name} did not answer in time.")
        try:
            self._client = self.prepare(self._client, min(timeout, _SILENCE))
            return work(self._client)
        except self._errors as error:
            self._hang_up(self.abandon)
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise TransportUnavailable(f"Cannot reach {self.name}: {cause}.") from None
