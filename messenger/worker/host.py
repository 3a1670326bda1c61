"""What a worker does for its handlers: it enforces timeouts, and gathers messages into lists."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from messenger.handlers.host import Host, RunGroup
from messenger.threads import Answer, ThreadPool, unwrap, wait_for_event
from messenger.worker.fates import Source
from messenger.worker.feed import Feed
from messenger.worker.slots import Slots
from messenger.worker.timekeeper import Timekeeper, message_tasks


@dataclass
class _Group:
    answers: asyncio.Future[list[Answer]]
    messages: list[Any] = field(default_factory=list)
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


class WorkerHost(Host):
    def __init__(
        self,
        feed: Feed,
        pool: ThreadPool,
        slots: Slots,
        timekeeper: Timekeeper,
        source: Source,
        is_trial: bool,
    ) -> None:
        super().__init__(pool.run, (source.link, source.queue))
        self.timeout = source.timeout
        self._feed = feed
        self._is_trial = is_trial
        self._pool = pool
        self._slots = slots
        self._timekeeper = timekeeper
        self._groups: dict[str, _Group] = {}

    async def within(self, name: str, seconds: float, call: Coroutine[Any, Any, Any]) -> Any:
        return await self._timekeeper.limit_coroutine(name, seconds, call)

    async def offload_within(self, name: str, seconds: float, function: Callable[[], Any]) -> Any:
        return await self._timekeeper.limit_thread(name, seconds, self._pool.submit(function))

    async def wait(self, seconds: float) -> bool:
        slots, stopping = self._slots, asyncio.Event()
        if may_be_overtaken := slots.count > 1:
            slots.give()
        try:
            with slots.setting_on_close(stopping):
                await wait_for_event(stopping, seconds)
        finally:
            if may_be_overtaken:
                await slots.take_in_turn()
        return not slots.is_closed

    async def gather(self, name: str, size: int, wait: float, message: Any, run: RunGroup) -> Any:
        """A list runs in one slot: that of the message which fills it, or else of its first."""
        if self._is_trial:  # It runs alone, so there is nothing to wait for.
            return await super().gather(name, size, wait, message, run)
        self._feed.hold_at_least(2 * size)
        if (group := self._groups.get(name)) is None:
            group = self._groups[name] = _Group(asyncio.get_running_loop().create_future())
        place = len(group.messages)
        group.messages.append(message)
        group.tasks += message_tasks.get(())
        if place + 1 == size or (place == 0 and await self._is_ours_to_run(name, group, wait)):
            del self._groups[name]
            message_tasks.set(group.tasks)
            try:
                group.answers.set_result(await run(group.messages))
            except BaseException as error:
                group.answers.set_result([(None, error)] * len(group.messages))
        elif not group.answers.done():
            self._slots.give()
            try:
                await asyncio.shield(group.answers)
            finally:
                self._slots.take()
        return unwrap(group.answers.result()[place])

    async def _is_ours_to_run(self, name: str, group: _Group, wait: float) -> bool:
        enough = asyncio.Event()
        group.answers.add_done_callback(lambda _: enough.set())
        self._slots.give()
        try:
            with self._slots.setting_on_close(enough):
                await wait_for_event(enough, wait)
        finally:
            if self._groups.get(name) is group:
                await self._slots.take_in_turn()
            else:
                self._slots.take()
        return self._groups.get(name) is group
