"""`deferred://`: handling a message in this process, once the response has been sent."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from messenger import headers as wire
from messenger.dispatcher import CALLER
from messenger.envelope import Status
from messenger.errors import MessengerError, describe
from messenger.link import Link
from messenger.plans import Send, Sequel
from messenger.response import AfterResponse
from messenger.sender import raise_unsent
from messenger.stamps import Failure
from messenger.tracebacks import format_traceback
from messenger.transport import dead_letter_queue
from messenger.workflows.launcher import InlineFailure, Launcher, Tools
from messenger.workflows.outlets import packet_for

logger = logging.getLogger("messenger.deferred")


@dataclass(frozen=True)
class Deferral:
    failure_links: Mapping[str, Link | None]
    """By the name of each `deferred://` transport."""
    home: Link | None
    """Where a replay goes, as a deferred transport has no queue."""

    def take(
        self, tools: Tools, launcher: Launcher, send: Send, sequel: Sequel, failure: Failure | None
    ) -> bool:
        if not send.transports or send.transports[0] not in self.failure_links:
            return False
        # `repeats` lets it resume the unique key that the dispatch has claimed.
        later = Launcher(tools, CALLER, repeats=True, cause=launcher.cause)
        if is_taken := AfterResponse.add(partial(self._run, later, send, sequel, failure)):
            launcher.status = Status.DEFERRED
        return is_taken

    async def _run(
        self, launcher: Launcher, send: Send, sequel: Sequel, failure: Failure | None
    ) -> None:
        try:
            await launcher.launch(send, sequel, failure)
        except Exception:
            logger.exception("%s %s, or what follows it, failed.", send.headers[wire.TYPE], send.id)
        for failed in launcher.failures:
            try:
                fate = await self._park(failed, send.transports[0])
            except MessengerError as error:
                fate = f"It is lost, as it could not be parked: {error}"
            name, cause = failed.send.headers[wire.TYPE], next(iter(failed.errors.values()))
            logger.error(
                "%s %s failed after the response. %s", name, failed.send.id, fate, exc_info=cause
            )

    async def _park(self, failed: InlineFailure, transport: str) -> str:
        if link := self.failure_links[transport]:
            destination = link.queues[0]
        elif link := self.home:
            destination = dead_letter_queue(link.queues[0])
        else:
            return "It is lost: set `failure_transport` to keep such messages."
        handlers = [handler for handler in failed.errors if handler]
        replay_on = self.home or link
        is_bound = any(handler.options.from_transport for handler in handlers)
        report = wire.Failure(
            transport=transport if is_bound else replay_on.name,
            queue=replay_on.queues[0],
            attempts=1,
            failed_at=datetime.now(UTC),
            handlers=tuple(handler.name for handler in handlers),
            error="; ".join(map(describe, failed.errors.values())),
            traceback="\n".join(map(format_traceback, failed.errors.values())),
        )
        packet = packet_for(failed.send, failed.sequel, None, None)
        state = wire.read_state(packet.headers)
        state = state.but(skip=failed.skip, caught=state.chain is not None)
        packet.headers = wire.with_failure(wire.with_state(packet.headers, state), report)
        packet.queue, packet.routing_key = destination, None
        raise_unsent(packet.id, [link], [await link.submit(packet)])
        return f"It is parked in {link.name!r}."
