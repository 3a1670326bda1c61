"""`Bus`: what an application holds. Each blocking call has an `a`-prefixed asyncio twin."""

import asyncio
import os
import sys
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property
from traceback import walk_stack
from types import TracebackType
from typing import Any, Self, Unpack, cast

from messenger import admin
from messenger.batch_status import BatchStatus
from messenger.bulk import Bulk
from messenger.dispatcher import Dispatcher
from messenger.envelope import DispatchOptions, Envelope, SendOptions, as_stamps, wrap
from messenger.errors import ConfigurationError, suggest
from messenger.failed import FailedMessages
from messenger.loops import acall_io, call_io, in_thread, run_blocking
from messenger.message import is_message_class
from messenger.operations.control import Control
from messenger.schema import validate
from messenger.settings.loader import Origin, find_file, load_file
from messenger.settings.models import Settings
from messenger.shared.cache import Cache
from messenger.shared.locks import Lock
from messenger.stamps import HoldStamp, Stamp
from messenger.wiring import upkeep
from messenger.wiring.application import Application
from messenger.wiring.workers import build_worker
from messenger.worker.limits import Summary, WorkerOptions
from messenger.worker.worker import Worker
from messenger.workflows.batches import Batches
lazy from messenger.testing import Fake

framework_bus: ContextVar[Callable[[], Bus] | None] = ContextVar("messenger.bus", default=None)
"""Set by a framework that runs our command: its own bus then stands for the usual file."""


class Bus:
    """Dispatches messages. One bus serves any thread, any event loop and any forked child."""

    name: str
    application: Application
    _buses: dict[str, Bus]

    def __init__(
        self,
        handlers: Iterable[object] = (),
        *,
        providers: Iterable[object] = (),
        middleware: Iterable[object] = (),
        transports: Mapping[str, object] | None = None,
        routing: Mapping[Any, str | Iterable[str]] | None = None,
        **settings: object,
    ) -> None:
        """Takes the keys of the YAML file, where objects may stand for their import paths."""
        sources = (
            handlers
            if isinstance(handlers, Iterable) and not isinstance(handlers, str)
            else [handlers]
        )
        settings |= {
            "handlers": [*sources, *providers],
            "middleware": list(middleware) if isinstance(middleware, Iterable) else [middleware],
            "transports": transports,
            "routing": routing,
        }
        origin = Origin()
        with origin.at():
            validated = validate(Settings, settings, origin.dialect)
        self._wire(validated, origin)

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str] | None = None, *, bus: str | None = None
    ) -> Self:
        """Read the settings. It connects on first use.

        With no path: `MESSENGER_CONFIG`, else `config/messenger.yaml`, else `messenger.yaml`.
        """
        if path is None and (find := framework_bus.get()):
            default = cast(Self, find())
            default.check()
        else:
            default = cls.__new__(cls)
            default._wire(*load_file(find_file(path)))
        return default if bus is None else default.named(bus)

    def named(self, name: str) -> Self:
        """Another of the `buses`. They share their transports and connections."""
        if name not in self.application.buses:
            raise ConfigurationError(
                f"There is no bus {name!r}. {suggest(name, self.application.buses)}"
            )
        return self._buses[name]  # type: ignore[return-value]

    def check(self) -> None:
        """Import the handlers and check the routing now, if that has had to wait for first use."""
        _ = self._dispatcher

    def dispatch[M](
        self,
        message: M,
        *,
        transaction: object = None,
        after_commit: object = None,
        **options: Unpack[DispatchOptions],
    ) -> Envelope[M]:
        """Send the message along its route and wait for the broker to confirm it.

        With no route it is handled here and now. Options: `delay` or `at`, `transport`, `queue`,
        `routing_key`, `stamps`, `id`, `unique`, `unique_for`, `correlation_id`, and
        `when=False` to do nothing.

        transaction: a SQLAlchemy session or connection, in whose transaction it is written to the
            outbox. False sends it now, even inside Django's `atomic()`.
        after_commit: a SQLAlchemy session, whose commit sends it. This needs no outbox.
        """
        if self.application.ambient_holder or transaction is not None or after_commit is not None:
            self._hold(options, transaction, after_commit, is_blocking=True)
        return self._dispatcher.dispatch(wrap(message, **options))

    async def adispatch[M](
        self,
        message: M,
        *,
        transaction: object = None,
        after_commit: object = None,
        **options: Unpack[DispatchOptions],
    ) -> Envelope[M]:
        if self.application.ambient_holder or transaction is not None or after_commit is not None:
            self._hold(options, transaction, after_commit, is_blocking=False)
        return await self._dispatcher.start(wrap(message, **options))

    def dispatch_many(
        self,
        messages: Iterable[object],
        *,
        transaction: object = None,
        after_commit: object = None,
        **options: Unpack[SendOptions],
    ) -> int:
        """Stream the messages out and say how many there were, or raise `DispatchManyError`."""
        self._hold(options, transaction, after_commit, is_blocking=True)
        return Bulk(self._dispatcher, **options).run(iter(_plural(messages)))

    async def adispatch_many(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *,
        transaction: object = None,
        after_commit: object = None,
        **options: Unpack[SendOptions],
    ) -> int:
        self._hold(options, transaction, after_commit, is_blocking=False)
        stream = aiter(messages) if isinstance(messages, AsyncIterable) else iter(_plural(messages))
        return await Bulk(self._dispatcher, **options).arun(stream)

    def handle(self, message: object, *, stamps: Iterable[Stamp] = ()) -> Any:
        """Run the handlers now, whatever the routing, and return the first one's result."""
        return self.dispatch(message, transport=(), stamps=stamps).result

    async def ahandle(self, message: object, *, stamps: Iterable[Stamp] = ()) -> Any:
        return (await self.adispatch(message, transport=(), stamps=stamps)).result

    def worker(self, *transports: str, **options: Unpack[WorkerOptions]) -> Worker:
        """A worker to `run` and `stop`. With no transports: all but the failure transports."""
        return build_worker(self.application, transports, options)

    def consume(self, *transports: str, **options: Unpack[WorkerOptions]) -> Summary:
        """What `messenger consume` does, in this process."""
        return self.worker(*transports, **options).run()

    async def aconsume(self, *transports: str, **options: Unpack[WorkerOptions]) -> Summary:
        return await self.worker(*transports, **options).arun()

    @property
    def failed(self) -> FailedMessages:
        """The parked messages, to `show`, `retry` or `remove`."""
        return FailedMessages(self.application.links, self.application.failure_transports)

    @property
    def cache(self) -> Cache:
        self.application.storage.require("The cache")
        return self.application.cache

    def lock(
        self,
        name: str,
        ttl: float | timedelta | None = None,
        *,
        wait: float | timedelta | None = None,
        token: str | None = None,
    ) -> Lock:
        """A lock across all processes, not yet acquired.

        ttl: its lifetime. With none, it lasts until it is released or this process dies.
        wait: how long `with` waits before it raises `LockTimeout`. Default: for ever.
        token: the `token` of a lock that another process acquired, to take it over.
        """
        self.application.storage.require("A lock")
        return Lock(self.application.storage, name, ttl, wait=wait, token=token)

    @property
    def batches(self) -> Batches:
        return self.application.batches

    def find_batch(self, id: str) -> BatchStatus | None:
        """By the id of the envelope that `dispatch` gave. None once it has been pruned."""
        return self.batches.find(id)

    async def afind_batch(self, id: str) -> BatchStatus | None:
        return await self.batches.afind(id)

    def setup(self, *transports: str) -> list[str]:
        """Create the queues, exchanges and tables. Gives warnings of what would not be durable."""
        return run_blocking(self.asetup(*transports))

    async def asetup(self, *transports: str) -> list[str]:
        return await upkeep.set_up(self.application, transports)

    def stats(self, *transports: str) -> dict[str, admin.Stats]:
        """By transport. The outbox, if there is one, counts as one called `outbox`."""
        return run_blocking(self.astats(*transports))

    async def astats(self, *transports: str) -> dict[str, admin.Stats]:
        return await upkeep.count(self.application, transports)

    def relay(self) -> int:
        """Send what waits in the outbox, and say how many went. Every worker does this too."""
        return self.application.relay().drain()

    async def arelay(self) -> int:
        return await asyncio.to_thread(self.relay)

    def purge(self, *transports: str) -> dict[str, int]:
        """Delete the waiting messages, and say how many. Parked ones stay."""
        return call_io(admin.purge(self.application.links_to_purge(transports)))

    async def apurge(self, *transports: str) -> dict[str, int]:
        return await acall_io(admin.purge(self.application.links_to_purge(transports)))

    def fake(self, *, mute: Iterable[type] = ()) -> Fake:
        """For a test: keep all in memory and record it, from now until the fake is restored.

        mute: classes whose handlers are not to run inline, such as events.
        """
        return Fake(self.application, mute)

    def pause(self, *transports: str) -> list[str]:
        """Have all workers leave these transports alone, or all of them, until `resume`."""
        return self._control.pause(*transports)

    async def apause(self, *transports: str) -> list[str]:
        return await in_thread(self.pause, *transports)

    def resume(self, *transports: str) -> list[str]:
        """Gives those that had been paused."""
        return self._control.resume(*transports)

    async def aresume(self, *transports: str) -> list[str]:
        return await in_thread(self.resume, *transports)

    def paused(self) -> list[str]:
        return self._control.paused()

    async def apaused(self) -> list[str]:
        return await in_thread(self.paused)

    def stop_workers(self) -> None:
        """Have every worker that has started by now finish what it runs, and stop."""
        self._control.stop_workers()

    async def astop_workers(self) -> None:
        await in_thread(self.stop_workers)

    def close(self) -> None:
        """Disconnect. Nothing is lost without it, and a later call connects again."""
        upkeep.close(self.application)

    async def aclose(self) -> None:
        await upkeep.aclose(self.application)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, *_: type[BaseException] | BaseException | TracebackType | None
    ) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<Bus {self.name!r}, transports: {list(self.application.dsns)}>"

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return self.application.code.dispatchers[self.name]

    def _hold(
        self, options: SendOptions, transaction: object, after_commit: object, is_blocking: bool
    ) -> None:
        """Add the stamp of whatever takes this dispatch in place of its transports."""
        if holder := self.application.holder(transaction, after_commit, is_blocking):
            options["stamps"] = (HoldStamp(holder=holder), *as_stamps(options.get("stamps", ())))

    @property
    def _control(self) -> Control:
        return Control(self.application.storage, self.application.links_named)

    def _wire(self, settings: Settings, origin: Origin) -> None:
        buses: dict[str, Bus] = {}
        application = Application(settings, origin, given=lambda name: {Bus: buses[name]})
        for name in application.buses:
            bus = self if name == application.default_bus else object.__new__(type(self))
            bus.name, bus.application, bus._buses = name, application, buses
            buses[name] = bus
        # While a module is being imported, the handlers may be waiting to import this very bus.
        if not _is_importing():
            self.check()


def _is_importing() -> bool:
    frames = walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in frames)


def _plural(messages: Iterable[object]) -> Iterable[object]:
    # A pydantic model iterates over its fields, which would make a baffling error.
    return [messages] if is_message_class(type(messages)) else messages
