"""One of the application's own transactions, as the holder of what is dispatched in it."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from messenger.bulk import BulkHolder
from messenger.envelope import Status
from messenger.loops import on_caller
from messenger.outbox.database import Cursor
from messenger.outbox.tables import Outbox
from messenger.plans import Plan


class Transaction(BulkHolder):
    status = Status.AWAITING_COMMIT
    holds_inline = False
    owner: Any
    """The framework's own session or connection."""

    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox

    @abstractmethod
    def run[T](self, work: Callable[[Cursor], T]) -> T:
        """Do the work inside the transaction. Called on the thread that has it."""

    async def arun[T](self, work: Callable[[Cursor], T]) -> T:
        return await on_caller(partial(self.run, work))

    async def hold_all(self, plans: list[Plan]) -> None:
        if self.outbox.diversion:
            for plan in plans:
                self.outbox.diversion(self.owner, plan)
        else:
            await self.arun(partial(self.outbox.write, planned=plans))
