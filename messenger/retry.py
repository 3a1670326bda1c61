"""Retry strategies: whether a failed message runs again, and after how long."""

import random
from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from messenger.envelope import Envelope
from messenger.errors import ConfigurationError
from messenger.imports import load
from messenger.pipeline import accepts, build, is_async, name_of
from messenger.schema import StrictModel
from messenger.units import LONGEST, Duration, RetryDuration, format_duration, to_seconds

RetryService = Callable[[Envelope[Any], BaseException], float | timedelta | None]
"""Your own strategy: the delay before the next attempt, or None to park the message."""


class Wait(NamedTuple):
    seconds: float
    leeway: float = 0
    """How much longer would still be inside the jitter window."""


def _path_or_callable(service: object) -> object:
    if not (isinstance(service, str) or callable(service)):
        raise ValueError("expected the import path of a function or a class")
    return service


_Service = Annotated[Any, AfterValidator(_path_or_callable), WithJsonSchema({"type": "string"})]


class RetryStrategy(StrictModel):
    """Retry n (from 0) waits `delay * multiplier**n`, give or take `jitter`, up to `max_delay`."""

    max_retries: int = Field(default=3, ge=0)
    """Retries after the first attempt."""
    delay: RetryDuration = 1
    """The wait before the first retry."""
    multiplier: float = Field(default=2, ge=1)
    max_delay: RetryDuration = 0
    """The longest wait; 0 is no limit."""
    jitter: float = Field(default=0.1, ge=0, le=1)
    """The share by which each wait is randomly shortened or lengthened."""
    delays: list[RetryDuration] | None = Field(default=None, min_length=1)
    """The waits, one for each retry. With a higher `max_retries` the last repeats."""
    until: Duration | None = None
    """Keep retrying for this long after the first failure."""
    service: _Service = None
    """Your own strategy: `(envelope, error)` gives the delay, or None to park the message."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        given = self.model_fields_set
        if "service" in given and (others := given - {"service"}):
            raise ValueError(f"`service` decides alone, so remove `{min(others)}`")
        if "delays" in given and (others := given & {"delay", "multiplier"}):
            raise ValueError(f"`delays` lists every wait, so remove `{min(others)}`")
        return self

    def resolved(self) -> Self:
        """The same, with its `service` imported and, if that is a class, built."""
        if self.service is None:
            return self
        service = load(self.service) if isinstance(self.service, str) else self.service
        service = build(service) if isinstance(service, type) else service
        if not callable(service) or is_async(service) or not accepts(service, 2):
            raise ConfigurationError(
                "a retry service is a plain `def` that takes (envelope, error)"
            )
        return self.model_copy(update={"service": service})

    def next_wait(
        self, envelope: Envelope[Any], error: BaseException, failing_for: float
    ) -> Wait | None:
        """The wait before another attempt, or None if the attempt that just failed was the last."""
        if self.service is not None:
            delay = self.service(envelope, error)
            return None if delay is None else Wait(to_seconds(delay))
        retries = envelope.attempt - 1
        if retries >= self._retry_limit:
            return None
        base = self._base_delay(retries)
        # Waits that were listed one by one are meant exactly.
        spread = 0 if self.delays and "jitter" not in self.model_fields_set else base * self.jitter
        longest = min(base + spread, self.max_delay or LONGEST)
        seconds = min(random.uniform(base - spread, base + spread), longest)
        if self.until is not None and failing_for + seconds > self.until:
            return None
        return Wait(seconds, longest - seconds)

    def explain(self) -> str:
        if self.service is not None:
            return f"as {name_of(self.service)} decides"
        if not (limit := self._retry_limit):
            return "never"
        waits = [self._base_delay(retries) for retries in range(int(min(limit, 6)))]
        shown = [format_duration(min(wait, self.max_delay or wait)) for wait in waits]
        times = "" if limit <= 6 else ", ..." if limit == float("inf") else f", ... ({limit} times)"
        until = "" if self.until is None else f" for up to {format_duration(self.until)}"
        return f"after {', '.join(shown)}{times}{until}"

    @property
    def _retry_limit(self) -> float:
        if "max_retries" in self.model_fields_set:
            return self.max_retries
        if self.until is not None:
            return float("inf")
        return len(self.delays) if self.delays else self.max_retries

    def _base_delay(self, retries: int) -> float:
        if self.delays:
            return self.delays[min(retries, len(self.delays) - 1)]
        try:
            return min(self.delay * float(self.multiplier) ** retries, LONGEST)
        except OverflowError:
            return LONGEST if self.delay else 0
