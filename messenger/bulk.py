"""`dispatch_many`: a stream of messages sent a chunk at a time, in flat memory."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from time import monotonic
from typing import Any, Unpack

from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, SendOptions, Status, as_stamps, wrap
from messenger.errors import (
    InvalidMessage,
    MessengerError,
    describe,
    is_passing,
)
from messenger.loops import run_blocking
from messenger.plans import Plan
from messenger.stamps import HoldStamp

_FIRST_CHUNK = 16
_LARGEST_CHUNK = 1000
_CHUNK_BYTES = 8 * 1024 * 1024
_CHUNK_SECONDS = 0.05
_MOST_REFUSALS = 1000


@dataclass(frozen=True)
class Refusal:
    index: int
    """Its place in the input, from 0."""
    message: Any
    error: Exception


class DispatchManyError(MessengerError):
    """Some messages were not accepted: the `refused`, and any that are still `unread`.

    Reading goes on past a refusal, but stops at an outage and after 1,000 refusals.
    """

    def __init__(
        self,
        accepted: int,
        refused: list[Refusal],
        unread: Iterator[Any] | AsyncIterator[Any] | None,
    ) -> None:
        places = ", ".join(str(refusal.index) for refusal in refused[:10])
        read = accepted + len(refused)
        super().__init__(
            f"{len(refused):,} of {read:,} messages were not accepted "
            f"(at index {places}{', ...' if len(refused) > 10 else ''})"
            f"{'' if unread is None else f', and any from index {read} on were not read'}. "
            f"The first failed with {describe(refused[0].error)}"
        )
        self.accepted = accepted
        self.refused = refused
        self.unread = unread
        self.__cause__ = refused[0].error


class BulkHolder(ABC):
    """A holder, made for one dispatch, to which many plans at once cost little more than one."""

    _gathered: list[Plan] | None = None

    @abstractmethod
    async def hold_all(self, plans: list[Plan]) -> None: ...

    async def hold(self, plan: Plan) -> None:
        if self._gathered is None:
            await self.hold_all([plan])
        else:
            self._gathered.append(plan)

    @asynccontextmanager
    async def gathering(self) -> AsyncIterator[None]:
        self._gathered = gathered = list[Plan]()
        try:
            yield
        finally:
            self._gathered = None
        if gathered:
            await self.hold_all(gathered)


class Bulk:
    """One call of `dispatch_many`."""

    def __init__(self, dispatcher: Dispatcher, **options: Unpack[SendOptions]) -> None:
        self._dispatcher = dispatcher
        self._options = options
        for key in ("stamps", "transport"):  # Each message needs them, so no one-shot iterators.
            if isinstance(value := options.get(key), Iterator):
                options[key] = tuple(value)
        stamps = as_stamps(options.get("stamps", ()))
        self._holder = next((s.holder for s in stamps if isinstance(s, HoldStamp)), None)
        self._chunk: dict[int, Envelope[Any]] = {}
        self._chunk_size = _FIRST_CHUNK
        self._chunk_ends = monotonic() + _CHUNK_SECONDS
        self._read = self._unanswered = self._duplicates = 0
        self._refused: list[Refusal] = []
        self._hit_outage = False
        self._flushing = asyncio.Lock()

    def run(self, messages: Iterator[Any]) -> int:
        # The input is read here, outside any loop: it may be a database cursor.
        try:
            for message in messages:
                if self._add(message) and not run_blocking(self._flush()):
                    return self._result(unread=messages)
        except BaseException as error:
            run_blocking(self._flush())
            self._note_progress(error)
            raise
        run_blocking(self._flush())
        return self._result(unread=None)

    async def arun(self, messages: Iterator[Any] | AsyncIterator[Any]) -> int:
        stream = messages if isinstance(messages, AsyncIterator) else _lift(messages)
        idle_flusher = asyncio.create_task(self._flush_while_idle())
        try:
            async for message in stream:
                if self._add(message) and not await asyncio.shield(self._flush_in_turn()):
                    return self._result(unread=messages)
        except BaseException as error:
            await asyncio.shield(self._flush_in_turn())
            self._note_progress(error)
            raise
        finally:
            idle_flusher.cancel()
        await asyncio.shield(self._flush_in_turn())
        return self._result(unread=None)

    async def _flush_while_idle(self) -> None:
        # A session takes one task at a time, and the input may be reading from it.
        while self._holder is None:
            await asyncio.sleep(_CHUNK_SECONDS)
            if self._chunk and monotonic() > self._chunk_ends:
                await asyncio.shield(self._flush_in_turn())

    async def _flush_in_turn(self) -> bool:
        async with self._flushing:
            return await self._flush()

    def _add(self, message: object) -> bool:
        """True when the chunk should go: it is full, or the input is slow."""
        try:
            self._chunk[self._read] = wrap(message, **self._options)
        except InvalidMessage as error:
            self._refused.append(Refusal(self._read, message, error))
        self._read += 1
        return len(self._chunk) >= self._chunk_size or monotonic() > self._chunk_ends

    async def _flush(self) -> bool:
        """True if it is worth going on."""
        chunk, self._chunk = self._chunk, {}
        bytes_before = self._dispatcher.sender.bytes_encoded
        self._unanswered += len(chunk)
        holder = self._holder
        async with holder.gathering() if isinstance(holder, BulkHolder) else nullcontext():
            results = await self._dispatcher.dispatch_all(list(chunk.values()))
        self._unanswered -= len(chunk)
        for (index, envelope), result in zip(chunk.items(), results, strict=True):
            if isinstance(result, Exception):
                self._refused.append(Refusal(index, envelope.message, result))
                self._hit_outage |= is_passing(result)
            elif result.status is Status.DUPLICATE:
                self._duplicates += 1
        chunk_bytes = self._dispatcher.sender.bytes_encoded - bytes_before
        fitting = len(chunk) * _CHUNK_BYTES // max(chunk_bytes, 1)
        self._chunk_size = max(1, min(fitting, len(chunk) * 8, _LARGEST_CHUNK))
        self._chunk_ends = monotonic() + _CHUNK_SECONDS
        return not self._hit_outage and len(self._refused) < _MOST_REFUSALS

    def _result(self, unread: Iterator[Any] | AsyncIterator[Any] | None) -> int:
        if self._refused:
            self._refused.sort(key=lambda refusal: refusal.index)
            raise DispatchManyError(self._read - len(self._refused), self._refused, unread)
        return self._read - self._duplicates

    def _note_progress(self, error: BaseException) -> None:
        """The input raised, or the call was interrupted. Say how far it had got."""
        if not isinstance(error, DispatchManyError):
            refused = sorted(refusal.index for refusal in self._refused)
            but = f", except those at index {refused}" if refused else ""
            error.add_note(
                f"The first {self._read - self._unanswered:,} messages were dispatched{but}."
            )


async def _lift(messages: Iterator[Any]) -> AsyncIterator[Any]:
    for message in messages:
        yield message
