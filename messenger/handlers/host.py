"""What a handler needs from the place where it runs."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from messenger.errors import HandlerTimeout
from messenger.link import Link
from messenger.loops import Offload
from messenger.plans import Send
from messenger.threads import Answer, unwrap
from messenger.units import format_duration

RunGroup = Callable[[list[Any]], Awaitable[list[Answer]]]


class Host:
    """A caller that handles a message inline. A worker can do more, and subclasses this."""

    timeout: float | None = None
    """For handlers that have none of their own."""
    has_given_up = False
    """It is cancelling its handlers, and that is no failure of theirs."""

    def __init__(self, offload: Offload, home: tuple[Link, str] | None = None) -> None:
        self.offload = offload
        self.home = home
        """In a worker, the queue that takes the parts of a workflow that have no route."""

    async def within(self, name: str, seconds: float, call: Coroutine[Any, Any, Any]) -> Any:
        """Run an `async def` handler, and cancel it after `seconds`."""
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await call
        except TimeoutError as error:
            if not timeout.expired():
                raise
            raise timed_out(name, seconds) from error.__cause__

    async def offload_within(self, name: str, seconds: float, function: Callable[[], Any]) -> Any:
        """Run a blocking handler. Nothing can stop one on a caller's own thread."""
        return await self.offload(function)

    async def gather(self, name: str, size: int, wait: float, message: Any, run: RunGroup) -> Any:
        """Run a handler that takes a list, and give this message's result."""
        return unwrap((await run([message]))[0])

    async def wait(self, seconds: float) -> bool:
        """Pass a short time without keeping other messages waiting. False if it was cut short."""
        await asyncio.sleep(seconds)
        return True

    async def keep(self, member: Send) -> bool:
        """Take over a member of a batch that its broker has refused, to send it later."""
        return False


def timed_out(
    name: str, seconds: float, kind: type[HandlerTimeout] = HandlerTimeout
) -> HandlerTimeout:
    return kind(f"{name} was still running after {format_duration(seconds)}")
