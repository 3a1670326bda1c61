"""`dispatch_many`: a stream of messages sent a chunk at a time, in flat memory."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, Unpack

from messenger.dispatcher import Dispatcher
from messenger.envelope import Envelope, SendOptions, wrap
from messenger.errors import (
    InvalidMessage,
    MessengerError,
    OutcomeUnknown,
    TransportUnavailable,
    describe,
)
from messenger.loops import run_blocking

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


class Bulk:
    """One call of `dispatch_many`."""

    def __init__(self, dispatcher: Dispatcher, **options: Unpack[SendOptions]) -> None:
        self._dispatcher = dispatcher
        self._options = options
        for key in ("stamps", "transport"):  # Each message needs them, so no one-shot iterators.
            if isinstance(value := options.get(key), Iterator):
                options[key] = tuple(value)
        self._chunk: dict[int, Envelope[Any]] = {}
        self._chunk_size = _FIRST_CHUNK
        self._chunk_ends = monotonic() + _CHUNK_SECONDS
        self._read = 0
        self._refused: list[Refusal] = []
        self._hit_outage = False

    def run(self, messages: Iterator[Any]) -> int:
        # The input is read here, outside any loop: it may be a database cursor.
        try:
            for message in messages:
                if self._add(message) and not run_blocking(self._flush()):
                    return self._result(unread=messages)
        except Exception as error:
            run_blocking(self._flush())
            self._note_progress(error)
            raise
        run_blocking(self._flush())
        return self._result(unread=None)

    async def arun(self, messages: Iterator[Any] | AsyncIterator[Any]) -> int:
        try:
            async for message in (
                messages if isinstance(messages, AsyncIterator) else _lift(messages)
            ):
                if self._add(message) and not await self._flush():
                    return self._result(unread=messages)
        except Exception as error:
            await self._flush()
            self._note_progress(error)
            raise
        await self._flush()
        return self._result(unread=None)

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
        results = await self._dispatcher.dispatch_all(list(chunk.values()))
        for (index, envelope), result in zip(chunk.items(), results, strict=True):
            if isinstance(result, Exception):
                self._refused.append(Refusal(index, envelope.message, result))
                self._hit_outage |= isinstance(result, TransportUnavailable | OutcomeUnknown)
        chunk_bytes = self._dispatcher.sender.bytes_encoded - bytes_before
        fitting = len(chunk) * _CHUNK_BYTES // max(chunk_bytes, 1)
        self._chunk_size = max(1, min(fitting, len(chunk) * 8, _LARGEST_CHUNK))
        self._chunk_ends = monotonic() + _CHUNK_SECONDS
        return not self._hit_outage and len(self._refused) < _MOST_REFUSALS

    def _result(self, unread: Iterator[Any] | AsyncIterator[Any] | None) -> int:
        if self._refused:
            self._refused.sort(key=lambda refusal: refusal.index)
            raise DispatchManyError(self._read - len(self._refused), self._refused, unread)
        return self._read

    def _note_progress(self, error: Exception) -> None:
        """The input itself raised. All that it gave before has been sent; say how that went."""
        if not isinstance(error, DispatchManyError):
            refused = sorted(refusal.index for refusal in self._refused)
            but = f", except those at index {refused}" if refused else ""
            error.add_note(f"The {self._read:,} messages before this were dispatched{but}.")


async def _lift(messages: Iterator[Any]) -> AsyncIterator[Any]:
    for message in messages:
        yield message
