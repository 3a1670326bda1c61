"""What takes the place of the outbox: plans in memory, until their transaction has committed.

A row would not do, as most tests run in a transaction that never really commits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

lazy from sqlalchemy import event

from messenger.handlers.host import Host
from messenger.loops import offload_for_caller, offload_nowhere, run_without_loop
from messenger.plans import Plan
from messenger.wiring.application import Application
from messenger.wiring.workers import sources_of
lazy from messenger.outbox.sessions import TRANSACTIONAL, until_commit


@dataclass(eq=False)
class _Held:
    plan: Plan
    is_committed: Callable[[], bool] = lambda: False

    def commit(self, *_: object) -> None:
        self.is_committed = lambda: True


class Commits:
    def __init__(self, application: Application) -> None:
        self._application = application
        self._held: list[_Held] = []
        self._connections: dict[object, _Savepoints] = {}

    def hold(self, owner: Any, plan: Plan) -> None:
        """`owner` is a connection of Django's, or a session or connection of SQLAlchemy's."""
        self._held.append(held := _Held(plan))
        if hasattr(owner, "run_on_commit"):
            _follow_django(owner, held)
        elif hasattr(owner, "get_bind"):
            self._follow_session(owner, held)
        else:
            self._follow_connection(getattr(owner, "sync_connection", owner), held)

    async def relay(self) -> None:
        """Send what has been committed since the last call."""
        for held in [held for held in self._held if held.is_committed()]:
            self._held.remove(held)
            homes = ((s.link, s.queue) for s in sources_of(self._application, ()))
            host = Host(offload_for_caller, next(homes, None))
            await self._application.code.engine.launch(held.plan, host, repeats=True)

    def _follow_session(self, session: Any, held: _Held) -> None:
        if TRANSACTIONAL in session.info:  # Its own commit is not the one that counts.
            return self._follow_connection(session.get_bind(), held)
        holder = until_commit(session, partial(offload_nowhere, held.commit), is_blocking=False)
        return run_without_loop(holder.hold(held.plan))

    def _follow_connection(self, connection: Any, held: _Held) -> None:
        if connection not in self._connections:
            self._connections[connection] = _Savepoints(connection)
        if not connection.in_transaction():  # As the INSERT would have.
            connection.begin()
        self._connections[connection].levels[-1].append(held)


class _Savepoints:
    """Follows a connection from the savepoint that it is in, whichever that is."""

    def __init__(self, connection: Any) -> None:
        self.levels: list[list[_Held]] = [[]]
        event.listen(connection, "savepoint", lambda *_: self.levels.append([]))
        event.listen(connection, "release_savepoint", partial(self._leave, keep=True))
        event.listen(connection, "rollback_savepoint", partial(self._leave, keep=False))
        event.listen(connection, "commit", partial(self._end, keep=True))
        event.listen(connection, "rollback", partial(self._end, keep=False))

    def _leave(self, *_: object, keep: bool) -> None:
        left = self.levels.pop()
        self.levels = self.levels or [[]]
        self.levels[-1] += left if keep else []

    def _end(self, *_: object, keep: bool) -> None:
        levels, self.levels = self.levels, [[]]
        for level in levels if keep else ():
            for held in level:
                held.commit()


def _follow_django(connection: Any, held: _Held) -> None:
    """A rollback drops the hook. A `TestCase` never runs it, so there the block's end counts."""
    depth = sum(block._from_testcase for block in connection.atomic_blocks)

    def outermost() -> object:
        return connection.atomic_blocks[depth : depth + 1], connection.savepoint_ids[
            depth - 1 : depth
        ]

    def has_ended() -> bool:
        is_kept = any(hook == held.commit for _, hook, _ in connection.run_on_commit)
        return is_kept and outermost() != block and not connection.needs_rollback

    block = outermost() if len(connection.atomic_blocks) > depth else None
    if depth:
        held.is_committed = has_ended
    connection.on_commit(held.commit)
