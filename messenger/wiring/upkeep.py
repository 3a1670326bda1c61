"""Setting up, counting and closing all that an application has: transports, outbox and store."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from messenger import admin
from messenger.errors import MessengerError
from messenger.link import Link
from messenger.loops import acall_io, in_thread, offload_for_caller
from messenger.wiring.infrastructure import OUTBOX_NAME, Infrastructure


async def set_up(parts: Infrastructure, names: Sequence[str]) -> list[str]:
    """One that is down does not keep the others waiting. Gives the warnings."""
    outbox, links = parts.targets(names)
    steps: list[Callable[[], Awaitable[Any]]] = [partial(_set_up, link) for link in links]
    if outbox:
        steps.insert(0, partial(offload_for_caller, outbox.database.setup))
    if not names and parts.storage.is_set:
        steps.append(partial(in_thread, parts.storage.store.setup))
    warnings, errors = list[str](), []
    for step in steps:
        try:
            warnings += await step() or []
        except MessengerError as error:
            errors.append(error)
    if errors:
        for other in errors[1:]:
            errors[0].add_note(str(other))
        raise errors[0]
    return warnings


async def count(parts: Infrastructure, names: Sequence[str]) -> dict[str, admin.Stats]:
    outbox, links = parts.targets(names)
    stats = await acall_io(admin.count(links, parts.failure_transports))
    if outbox:
        stats[OUTBOX_NAME] = await offload_for_caller(outbox.backlog)
    return stats


def close(parts: Infrastructure) -> None:
    for closing in _start_closing(parts):
        closing.result()
    parts.storage.close()
    if parts.outbox:
        parts.outbox.database.close()


async def aclose(parts: Infrastructure) -> None:
    for closing in _start_closing(parts):
        await asyncio.wrap_future(closing)
    await in_thread(parts.storage.close)
    if parts.outbox:
        await offload_for_caller(parts.outbox.database.close)


async def _set_up(link: Link) -> list[str]:
    return await acall_io(admin.set_up([link]))


def _start_closing(parts: Infrastructure) -> list[Future[None]]:
    return [closing for link in parts.links.values() if (closing := link.start_closing())]
