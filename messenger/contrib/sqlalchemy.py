"""`Transactional`: a handler's SQLAlchemy session, committed with its inbox and its follow-ons."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from datetime import timedelta
from typing import Any

try:
    from sqlalchemy import Engine
    from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
    from sqlalchemy.orm import Session, sessionmaker
except ImportError as error:
    raise ImportError(
        "Transactional needs SQLAlchemy. Install messenger-py with its `sqlalchemy` extra."
    ) from error

from messenger.contrib.transactions import BaseTransactional
from messenger.envelope import being_handled
from messenger.errors import ConfigurationError
from messenger.handlers.injection import Values
from messenger.imports import load
from messenger.outbox.sessions import TRANSACTIONAL, SessionOrConnection, UntilCommit
from messenger.outbox.tables import Outbox
from messenger.outbox.transaction import Transaction
from messenger.stamps import HoldStamp

__all__ = ["Transactional"]

Source = Engine | AsyncEngine | sessionmaker[Any] | async_sessionmaker[Any] | str


class Transactional(BaseTransactional):
    """Gives the handler a `Session`, or an `AsyncSession` if it is `async def`.

    sources: an engine or a sessionmaker, or its import path; one of each kind that is needed.
    inbox: whether to skip a message that this handler has committed before.
    keep: how long the inbox remembers a message.
    """

    def __init__(
        self, *sources: Source, inbox: bool = True, keep: float | timedelta = timedelta(days=7)
    ) -> None:
        super().__init__(inbox=inbox, keep=keep)
        makers = [_maker_of(load(each) if isinstance(each, str) else each) for each in sources]
        self._makers = {isinstance(maker, async_sessionmaker): maker for maker in makers}

    def provides(self, handler: str, is_async: bool) -> tuple[type, ...]:
        if is_async not in self._makers:
            kind = "AsyncEngine or async_sessionmaker" if is_async else "Engine or sessionmaker"
            raise ConfigurationError(
                f"{handler} is {'`async def`' if is_async else 'blocking'}, so give Transactional "
                f"your {kind}"
            )
        return self._session_types(is_async)

    @contextmanager
    def begin(self, outbox: Outbox, values: Values) -> Iterator[Transaction]:
        with ExitStack() as stack:
            if (outer := _outer(is_async=False)) is None:
                connection = stack.enter_context(self._engine(is_async=False).begin())
            else:
                if isinstance(connection := outer, Session):
                    outer.flush()
                    connection = outer.connection()
                SessionOrConnection(outbox, connection).run(outbox.begin_writing)
                stack.enter_context(connection.begin_nested())
            session = stack.enter_context(self._session(connection, outbox, values, is_async=False))
            yield SessionOrConnection(outbox, connection, session)
            session.commit()

    @asynccontextmanager
    async def abegin(self, outbox: Outbox, values: Values) -> AsyncIterator[Transaction]:
        async with AsyncExitStack() as stack:
            if (outer := _outer(is_async=True)) is None:
                connection = await stack.enter_async_context(self._engine(is_async=True).begin())
            else:
                if isinstance(connection := outer, AsyncSession):
                    await outer.flush()
                    connection = await outer.connection()
                await SessionOrConnection(outbox, connection).arun(outbox.begin_writing)
                await stack.enter_async_context(connection.begin_nested())
            session = self._session(connection, outbox, values, is_async=True)
            await stack.enter_async_context(session)
            yield SessionOrConnection(outbox, connection, session)
            await session.commit()

    def _engine(self, is_async: bool) -> Any:
        if (engine := self._makers[is_async].kw.get("bind")) is None:
            raise ConfigurationError("The sessionmaker given to Transactional has no `bind`.")
        return engine

    def _session(self, connection: Any, outbox: Outbox, values: Values, is_async: bool) -> Any:
        blocking = getattr(connection, "sync_connection", connection)
        if blocking._is_autocommit_isolation():  # The mark would outlive a handler that fails.
            raise ConfigurationError("Transactional needs an engine that is not in AUTOCOMMIT.")
        # In a savepoint, or a commit by the handler would part the inbox from the follow-ons.
        session = self._makers[is_async](bind=connection, join_transaction_mode="create_savepoint")
        if session.get_bind() is not blocking:
            raise ConfigurationError(
                f"{type(session).__name__} chooses its own connections. Give Transactional the "
                "engine in place of the sessionmaker."
            )
        session.info[TRANSACTIONAL] = outbox
        values.update(dict.fromkeys(self._session_types(is_async), session))
        return session

    def _session_types(self, is_async: bool) -> tuple[type, ...]:
        """Its class, and the bases of that which are sessions."""
        root = AsyncSession if is_async else Session
        return tuple(c for c in self._makers[is_async].class_.__mro__ if issubclass(c, root))


def _outer(is_async: bool) -> Any:
    """The session or connection in whose transaction this handler is running inline."""
    hold = (envelope := being_handled.get()) and envelope.last(HoldStamp)
    if not (hold and isinstance(holder := hold.holder, SessionOrConnection | UntilCommit)):
        return None
    if holder.is_async != is_async:
        raise ConfigurationError(
            "A Transactional handler that runs inline joins its caller's transaction, so both "
            "have to be blocking, or both asyncio. Or route its message to a transport."
        )
    return holder.to_join


def _maker_of(source: object) -> Any:
    if isinstance(source, Engine):
        return sessionmaker(source)
    if isinstance(source, AsyncEngine):
        return async_sessionmaker(source)
    maker = getattr(source, "session_factory", source)
    if isinstance(maker, sessionmaker | async_sessionmaker):
        return maker
    raise ConfigurationError(
        f"Transactional takes an engine or a sessionmaker, not {type(source).__name__}"
    )
