"""What the buses of one set of settings share."""

import sys
import threading
from collections.abc import Callable
from typing import ClassVar

from messenger.envelope import wrap
from messenger.errors import RoutingError
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.link import Link
from messenger.outbox.relay import Relay
from messenger.plans import Holder
from messenger.settings.loader import Origin
from messenger.settings.models import Settings
from messenger.shared.cache import Cache
from messenger.wiring.infrastructure import Infrastructure
from messenger.wiring.loading import Additions, Code, Loader
from messenger.worker.chores import Chore
from messenger.workflows.batches import Batches
from messenger.workflows.schedule import Scheduler
lazy from messenger.outbox import sessions


class Application(Infrastructure):
    """Building it imports none of the user's code. Asking for `code` does."""

    integrations: ClassVar[list[Callable[[Application], None]]] = []
    """Each sees every new application, before its code is loaded."""

    def __init__(self, settings: Settings, origin: Origin, given: Callable[[str], Values]) -> None:
        super().__init__(settings, origin)
        self.cache = Cache(self.storage)
        self.batches = Batches(
            self.ledger,
            dispatch=lambda addition: self.code.dispatchers[None].start(wrap(addition)),
            pay=lambda sheet: self.code.engine.pay(sheet),
        )
        self.ambient_holder: Callable[[], Holder | None] | None = None
        """A framework's. Asked on the caller's thread, at each dispatch with no `transaction=`."""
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
            chores["relay the outbox"] = self.relay(host.home)
        return chores

    def relay(self, home: tuple[Link, str] | None = None) -> Relay:
        """What has no route goes to `home`: by default, the queue that a worker takes first."""
        links = self.links_named((), with_failures=False)
        home = home or next(((link, link.queues[0]) for link in links if link.queues), None)
        return Relay(self.require_outbox("The relay"), self.code.engine, home, self.storage.lease)

    def holder(self, transaction: object, after_commit: object, is_blocking: bool) -> Holder | None:
        """Whatever takes a dispatch with these options, in place of its transports."""
        if after_commit is None and transaction is None:
            return self.ambient_holder() if self.ambient_holder else None
        if after_commit is None and transaction is False:
            return None
        if after_commit is not None and transaction is not None:
            raise RoutingError("Give transaction= or after_commit=, not both.")
        if "sqlalchemy" not in sys.modules:
            raise RoutingError("transaction= and after_commit= take a SQLAlchemy session.")
        if after_commit is not None:
            return sessions.until_commit(after_commit, self.code.engine.launch, is_blocking)
        return sessions.in_transaction(
            transaction, self.require_outbox("transaction="), is_blocking
        )
