"""What the buses of one set of settings share."""

import threading
from collections.abc import Callable

from messenger.cache import Cache
from messenger.envelope import wrap
from messenger.handlers.host import Host
from messenger.handlers.injection import Values
from messenger.infrastructure import Infrastructure
from messenger.loading import Code, Loader
from messenger.schedule import Scheduler
from messenger.settings.loader import Origin
from messenger.settings.models import Settings
from messenger.worker.chores import Chore
from messenger.workflows.batches import Batches


class Application(Infrastructure):
    """Building it imports none of the user's code. Asking for `code` does."""

    def __init__(self, settings: Settings, origin: Origin, given: Callable[[str], Values]) -> None:
        super().__init__(settings, origin)
        self.cache = Cache(self.storage)
        self.batches = Batches(
            self.ledger,
            dispatch=lambda addition: self.code.dispatchers[None].start(wrap(addition)),
            pay=lambda sheet: self.code.engine.pay(sheet),
        )
        self._given = given
        self._code: Code | None = None
        self._loading = threading.RLock()

    @property
    def code(self) -> Code:
        if self._code is None:
            with self._loading:
                self._code = self._code or Loader(self, self._given).load(self.batches)
        return self._code

    def chores(self, host: Host) -> dict[str, Chore]:
        """What every worker does besides handling. What has no route goes to the host's home."""
        code, chores = self.code, dict[str, Chore]()
        if self.storage.is_set:
            chores["watch over batches"] = lambda: code.engine.sweep(host)
        if code.schedules:
            scheduler = Scheduler(code.schedules, self.storage, code.dispatchers[None])
            chores["run the schedules"] = scheduler.tick
        return chores
