"""A named transport as the rest of the core uses it: from any thread, loop or forked child."""

import asyncio
import atexit
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from time import monotonic, time
from weakref import WeakSet, finalize

from tenacity import AsyncRetrying, retry_if_result, stop_before_delay, wait_random_exponential

from messenger import headers as wire
from messenger.errors import (
    MessageTooLarge,
    OutcomeUnknown,
    RoutingError,
    TransportError,
    TransportUnavailable,
    describe,
    suggest,
)
from messenger.loops import call_io, has_io_loop, inherited, io_loop, start_io
from messenger.stamps import SentStamp
from messenger.threads import Mailbox, resolve
from messenger.transport import CanSendBlocking, Packet, Transport

SendResult = TransportError | None
_Submitted = tuple[Packet, asyncio.Future[SendResult]]

_WORTH_RESENDING = (TransportUnavailable, OutcomeUnknown)
# A try with less time than this would only replace the real cause with "timed out".
_SHORTEST_TRY = 0.25
# While this many batches await their confirmation, further packets gather, for a moment at most.
_BATCHES_AT_ONCE = 2
_LONGEST_GATHERING = 0.02

_links: WeakSet[Link] = WeakSet()


class Link:
    def __init__(
        self, name: str, build: Callable[[], Transport], send_timeout: float, max_body_size: int
    ) -> None:
        self.name = name
        self.max_body_size = max_body_size
        self.sent_stamp = SentStamp(transport=name)
        self._build = build
        self._send_timeout = send_timeout
        self._start_afresh()
        _links.add(self)

    def _start_afresh(self) -> None:
        self._transport = transport = self._build()
        self._try_send = transport.try_send if isinstance(transport, CanSendBlocking) else None
        self._submitted: Mailbox[_Submitted] | None = None
        self._batches: set[asyncio.Task[None]] = set()
        self._gathered: list[_Submitted] = []
        self._gathering_ends: asyncio.TimerHandle | None = None
        self._in_use = False
        self.queues = tuple(transport.queues)
        self._close_if_dropped = finalize(self, _close_dropped, transport)
        self._close_if_dropped.atexit = False

    @property
    def transport(self) -> Transport:
        """Only for use on the I/O loop."""
        self._in_use = True
        return self._transport

    @contextmanager
    def replaced_by(self, transport: Transport) -> Iterator[None]:
        """For a test. The real transport keeps its connections meanwhile."""
        real = self._build, self._transport, self._try_send, self._in_use
        self._build, self._transport, self._try_send = lambda: transport, transport, None
        try:
            yield
        finally:
            self._build, self._transport, self._try_send, self._in_use = real

    def check(self, packet: Packet) -> None:
        if packet.queue is not None and packet.queue not in self.queues:
            raise RoutingError(
                f"The transport {self.name!r} has no queue {packet.queue!r}. "
                f"{suggest(packet.queue, self.queues)}"
            )
        if len(packet.body) > self.max_body_size:
            raise MessageTooLarge(
                f"This {packet.headers[wire.TYPE]} takes {len(packet.body):,} bytes, and the limit "
                f"on {self.name!r} is {self.max_body_size:,}. Send a reference to the data, or "
                "raise max_body_size."
            )

    def submit(self, packet: Packet) -> asyncio.Future[SendResult]:
        """Start sending, from any loop. Packets submitted close together go as one batch."""
        if self._submitted is None:
            self._submitted = Mailbox(io_loop(), self._gather)
        future = asyncio.get_running_loop().create_future()
        self._submitted.post((packet, future))
        return future

    def send_blocking(self, packet: Packet) -> SendResult:
        if self._try_send is None or packet.delay > self._transport.max_delay:
            return call_io(self.send([packet]))[0]
        started = monotonic()
        self._in_use = True
        error: SendResult = None
        try:
            if self._try_send(packet, self._send_timeout):
                return None
        except _WORTH_RESENDING as failure:
            error = failure
        except TransportError as failure:
            return failure
        if error and monotonic() - started > self._send_timeout - _SHORTEST_TRY:
            return error
        return _more_careful(error, call_io(self.send([packet], started))[0])

    async def send(
        self, packets: Sequence[Packet], started: float | None = None
    ) -> list[SendResult]:
        """On the I/O loop: send, and through an outage keep at it until the deadline."""
        deadline = (started or monotonic()) + self._send_timeout
        results = await self._send_once(packets, deadline, waited=0)
        if not any(isinstance(result, _WORTH_RESENDING) for result in filter(None, results)):
            return results

        async def resend() -> bool:
            unsent = [i for i, result in enumerate(results) if isinstance(result, _WORTH_RESENDING)]
            waited = monotonic() - (deadline - self._send_timeout)
            again = await self._send_once([packets[i] for i in unsent], deadline, waited)
            for index, result in zip(unsent, again, strict=True):
                results[index] = _more_careful(results[index], result)
            return any(isinstance(result, _WORTH_RESENDING) for result in again)

        if (remaining := deadline - monotonic() - _SHORTEST_TRY) > 0:
            await AsyncRetrying(
                retry=retry_if_result(bool),
                wait=wait_random_exponential(multiplier=0.05, max=1, min=0.02),
                stop=stop_before_delay(remaining),
                retry_error_callback=lambda _: None,
            )(resend)
        return results

    async def close(self) -> None:
        self._start_batch()
        if self._batches:
            await asyncio.wait(self._batches)
        if self._in_use:
            self._in_use = False
            await self._transport.close()

    def start_closing(self) -> Future[None] | None:
        return start_io(self.close()) if self._in_use else None

    async def _send_once(
        self, packets: Sequence[Packet], deadline: float, waited: float
    ) -> list[SendResult]:
        packets = [self._fit_delay(p, waited) if p.delay else p for p in packets]
        try:
            return await self.transport.send(packets, deadline - monotonic())
        except TransportError as error:
            return [error] * len(packets)

    def _fit_delay(self, packet: Packet, waited: float) -> Packet:
        """A delay too long for one send notes when it ends, and workers pass it on until then."""
        delay = max(packet.delay - waited, 0)
        if delay <= self._transport.max_delay:
            return replace(packet, delay=delay) if waited else packet
        state = wire.read_state(packet.headers).but(due=int((time() + delay) * 1000) + 1)
        headers = wire.with_state(packet.headers, state)
        return replace(packet, headers=headers, delay=self._transport.max_delay, leeway=0)

    def _gather(self, submitted: list[_Submitted]) -> None:
        self._gathered += submitted
        if len(self._batches) < _BATCHES_AT_ONCE:
            self._start_batch()
        elif self._gathering_ends is None:
            self._gathering_ends = io_loop().call_later(_LONGEST_GATHERING, self._start_batch)

    def _start_batch(self) -> None:
        if self._gathering_ends:
            self._gathering_ends.cancel()
        batch, self._gathered, self._gathering_ends = self._gathered, [], None
        if batch:
            task = io_loop().create_task(self._send_batch(batch))
            self._batches.add(task)
            task.add_done_callback(self._end_batch)

    def _end_batch(self, task: asyncio.Task[None]) -> None:
        self._batches.discard(task)
        if len(self._batches) < _BATCHES_AT_ONCE:
            self._start_batch()

    async def _send_batch(self, batch: list[_Submitted]) -> None:
        try:
            results = await self.send([packet for packet, _ in batch])
        except Exception as error:  # A fault in a backend must not leave its callers waiting.
            reason = f"The transport {self.name!r} raised {describe(error)}."
            results = [OutcomeUnknown(reason, packet.id) for packet, _ in batch]
        by_loop = defaultdict(list)
        for (_, future), result in zip(batch, results, strict=True):
            by_loop[future.get_loop()].append((future, result))
        for loop, answers in by_loop.items():
            with suppress(RuntimeError):  # That loop has closed, so nobody is waiting.
                loop.call_soon_threadsafe(resolve, answers)


def _more_careful(earlier: SendResult, later: SendResult) -> SendResult:
    """Once a message may have arrived, no later failure can say that it did not."""
    return earlier if later is not None and isinstance(earlier, OutcomeUnknown) else later


def _close_dropped(transport: Transport) -> None:
    """A bus that is made for each request and never closed must not leak its connections."""
    if has_io_loop():
        start_io(transport.close())


@atexit.register
def _say_goodbye() -> None:
    # Nothing is buffered, so this only spares the broker's log a dropped connection.
    if has_io_loop():  # It is too late to start one.
        wait([closing for link in list(_links) if (closing := link.start_closing())], timeout=0.5)


def _after_fork() -> None:
    for link in _links:
        inherited.append(vars(link).copy())
        link._close_if_dropped.detach()
        link._start_afresh()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
