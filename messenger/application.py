"""What the buses of one set of settings share."""

import threading
from collections.abc import Callable
from typing import ClassVar

from messenger.cache import Cache
from messenger.envelope import wrap
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.infrastructure import Infrastructure
from messenger.loading import Additions, Code, Loader
from messenger.outbox.relay import Relay
from messenger.plans import Holder
from messenger.schedule import Scheduler
from messenger.settings.loader import Origin
from messenger.settings.models import Settings
from messenger.worker.chores import Chore
from messenger.workflows.batches import Batches


class Application(Infrastructure):
    """Building it imports none of the user's code. Asking for `code` does."""

    integrations: ClassVar[list[Callable[["Application"], None]]] = []
    """Each sees every new application, before its code is loaded."""

    def __init__(self, settings: Settings, origin: Origin, given: Callable[[str], Values]) -> None:
        super().__init__(settings, origin)
        self.cache = Cache(self.storage)
        self.batches = Batches(
            self.ledger,
            dispatch=lambda addition: self.code.dispatchers[None].start(wrap(addition)),
            pay=lambda sheet: self.code.engine.pay(sheet),
        )
        self.holders: list[Callable[[], Holder | None]] = []
        """Asked in turn at each dispatch, on the caller's thread. The first to answer takes it."""
        self.additions = Additions()
        self._given = given
        self._code: Code | None = None
        self._loading = threading.RLock()
        for integrate in self.integrations:
            integrate(self)

    @property
    def code(self) -> Code:
        if self._code is None:
            with self._loading:
                self._code = self._code or Loader(self, self._given, self.additions).load(
                    self.batches
                )
        return self._code

    def chores(self, host: Host) -> dict[str, Chore]:
        """What every worker does besides handling. What has no route goes to the host's home."""
        code, chores = self.code, dict[str, Chore]()
        if self.storage.is_set:
            chores["watch over batches"] = lambda: code.engine.sweep(host)
        if code.schedules:
            scheduler = Scheduler(code.schedules, self.storage, code.dispatchers[None])
            chores["run the schedules"] = scheduler.tick
        if self.outbox:
            chores["relay the outbox"] = self.relay(host)
        return chores

    def relay(self, host: Host) -> Relay:
        return Relay(self.require_outbox("The relay"), self.code.engine, host, self.storage.lease)
