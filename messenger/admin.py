"""Setting up, counting and purging transports. All of it runs on the I/O loop."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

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
    oldest: float | None = field(default=None, compare=False)
    """Seconds for which the oldest ready message has been ready. None if there is none, too."""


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
    return {
        link.name: add_up((await count_queues(link, link.name in failure_transports)).values())
        for link in links
    }


async def count_queues(link: Link, holds_failures: bool) -> dict[str, Stats]:
    return {queue: await _count(link, queue, holds_failures) for queue in link.queues}


def add_up(parts: Collection[Stats]) -> Stats:
    if not parts:
        return Stats(None, None, None, None)
    return Stats(
        ready=_total(part.ready for part in parts),
        delayed=_total(part.delayed for part in parts),
        in_flight=_total(part.in_flight for part in parts),
        failed=_total(part.failed for part in parts),
        oldest=max((part.oldest for part in parts if part.oldest is not None), default=None),
    )


async def purge(links: Iterable[Link]) -> dict[str, int]:
    purged = {}
    for link in links:
        if not isinstance(transport := link.transport, CanPurge):
            raise TransportError(f"The transport {link.name!r} cannot be purged.")
        purged[link.name] = sum([await transport.purge(queue) for queue in _to_run(link)])
    return purged


async def _count(link: Link, queue: str, holds_failures: bool) -> Stats:
    if not isinstance(transport := link.transport, CanCount):
        return Stats(None, None, None, None)
    work = [await transport.count(each) for each in (queue, suspect_queue(queue))]
    dead = await transport.count(dead_letter_queue(queue))
    parts = [
        Stats(
            each.ready,
            each.delayed,
            each.in_flight,
            each.ready if holds_failures else 0,
            each.oldest,
        )
        for each in work
    ]
    return add_up([*parts, Stats(0, 0, 0, dead.ready)])


def _to_run(link: Link) -> list[str]:
    return [*link.queues, *map(suspect_queue, link.queues)]


def _total(counts: Iterable[int | None]) -> int | None:
    total = 0
    for count in counts:
        if count is None:
            return None
        total += count
    return total
