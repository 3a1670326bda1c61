"""`deferred://` for FastAPI, Starlette, Django and any other ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from typing import Any

from messenger.response import AfterResponse

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]

_TIME_FOR_AN_ERROR_PAGE = 1.0


class DeferredMiddleware:
    """Handles a request's deferred messages when the application has finished its response."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app = app
        self._running: set[asyncio.Future[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, partial(self._finish_before_shutdown, receive), send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        after = AfterResponse()
        try:
            with after.collecting():
                await self.app(scope, receive, send)
        except BaseException:
            if after.close():  # Whatever is around us has yet to send its error page.
                self._start(_run_after(asyncio.current_task(), after))
            raise
        if after.close():
            # A middleware around us may cancel the request once its response is out.
            await asyncio.shield(self._start(after.run()))
        return None

    def _start(self, work: Awaitable[None]) -> asyncio.Future[None]:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def _finish_before_shutdown(self, receive: Receive) -> Event:
        event = await receive()
        if event["type"] == "lifespan.shutdown" and self._running:
            await asyncio.wait(self._running)
        return event


async def _run_after(request: asyncio.Task[Any] | None, after: AfterResponse) -> None:
    if request is not None:
        await asyncio.wait([request], timeout=_TIME_FOR_AN_ERROR_PAGE)
    await after.run()
