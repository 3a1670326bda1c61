"""Setting up, counting and purging transports. All of it runs on the I/O loop."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from messenger.errors import TransportError
from messenger.link import Link
from messenger.transport import (
    CanCount,
    CanPurge,
    CanReportRisks,
    CanSetUp,
    dead_letter_queue,
    suspect_queue,
)


@dataclass(frozen=True)
class Stats:
    """The messages on one transport. None is what its broker cannot tell."""

    ready: int | None
    delayed: int | None
    in_flight: int | None
    failed: int | None
    """In its dead-letter queues. Those in a failure transport count as that one's."""


async def set_up(links: Iterable[Link]) -> list[str]:
    warnings = []
    for link in links:
        if isinstance(transport := link.transport, CanSetUp):
            await transport.setup()
        warnings += await risks(link)
    return warnings


async def risks(link: Link) -> list[str]:
    return (
        await transport.risks() if isinstance(transport := link.transport, CanReportRisks) else []
    )


async def count(links: Iterable[Link], failure_transports: Collection[str]) -> dict[str, Stats]:
    return {link.name: await _count(link, link.name in failure_transports) for link in links}


async def purge(links: Iterable[Link]) -> dict[str, int]:
    purged = {}
    for link in links:
        if not isinstance(transport := link.transport, CanPurge):
            raise TransportError(f"The transport {link.name!r} cannot be purged.")
        purged[link.name] = sum([await transport.purge(queue) for queue in _to_run(link)])
    return purged


async def _count(link: Link, holds_failures: bool) -> Stats:
    if not isinstance(transport := link.transport, CanCount) or not link.queues:
        return Stats(None, None, None, None)
    work = [await transport.count(queue) for queue in _to_run(link)]
    dead = [await transport.count(dead_letter_queue(queue)) for queue in link.queues]
    return Stats(
        ready=_total(counts.ready for counts in work),
        delayed=_total(counts.delayed for counts in work),
        in_flight=_total(counts.in_flight for counts in work),
        failed=_total(counts.ready for counts in (dead + work if holds_failures else dead)),
    )


def _to_run(link: Link) -> list[str]:
    return [*link.queues, *map(suspect_queue, link.queues)]


def _total(counts: Iterable[int | None]) -> int | None:
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
