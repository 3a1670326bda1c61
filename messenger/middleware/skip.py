"""Dropping a message on a condition."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError
from messenger.handlers.guard import Check, Guard, Run, Site
from messenger.handlers.signals import Discard
from messenger.pipeline import CallNext, accepts, is_async

Condition = Callable[[Any], object]


class Skip(Guard):
    """Discard a message `when` a function of it is true, or `unless` it is. It may be async."""

    def __init__(self, when: Condition | None = None, *, unless: Condition | None = None) -> None:
        condition = when or unless
        if (when and unless) or not callable(condition) or not accepts(condition, 1):
            raise ConfigurationError("Skip takes when= or unless=: one function of the message.")
        self._condition = condition
        self._skips_if = unless is None

    def bind(self, site: Site) -> Check:
        condition: Callable[[Any], Any] = self._condition
        is_awaited = is_async(condition)

        async def check(envelope: Envelope[Any], call_next: CallNext, run: Run) -> Envelope[Any]:
            ask = partial(condition, envelope.message)
            answer = ask() if is_awaited else await run.host.offload(ask)
            if bool(await answer if inspect.isawaitable(answer) else answer) is self._skips_if:
                raise Discard
            return await call_next(envelope)

        return check
