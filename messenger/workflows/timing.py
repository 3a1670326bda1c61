"""When a schedule ticks. Instants here are seconds since the epoch."""

from datetime import UTC, datetime, tzinfo
from math import floor, inf
from typing import Protocol
lazy from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

lazy from cronsim import CronSim, CronSimError

from messenger.errors import ConfigurationError, suggest
from messenger.units import format_duration

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Timing(Protocol):
    zone: tzinfo

    def after(self, instant: float) -> float:
        """The first tick that is later."""

    def by(self, instant: float) -> float:
        """The last tick that is not."""


class Every:
    """Counted from the epoch, so that all workers agree."""

    zone: tzinfo = UTC

    def __init__(self, seconds: float) -> None:
        self._ms = round(seconds * 1000)

    def after(self, instant: float) -> float:
        return (round(instant * 1000) // self._ms + 1) * self._ms / 1000

    def by(self, instant: float) -> float:
        return round(instant * 1000) // self._ms * self._ms / 1000

    def __str__(self) -> str:
        return f"every {format_duration(self._ms / 1000)}"


class Cron:
    """When the clocks change, a fixed time ticks once, and `*` in the hour follows real time."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        self.zone = zone
        self._written = " ".join(expression.split())
        self._expression = _ALIASES.get(self._written.lower(), self._written)
        try:
            is_ever_due = self.after(datetime.now(UTC).timestamp()) < inf
        except CronSimError as error:
            raise ConfigurationError(
                f"{expression!r} is not a cron expression ({str(error).lower()}). Write minute, "
                "hour, day of month, month and day of week, as in '30 2 * * mon-fri'"
            ) from None
        if not is_ever_due:
            raise ConfigurationError(f"{expression!r} never comes")

    def after(self, instant: float) -> float:
        return self._first(floor(instant), reverse=False, beyond=instant)

    def by(self, instant: float) -> float:
        tick = self._first(floor(instant) + 1, reverse=True, beyond=floor(instant) + 1)
        # From inside an hour that comes twice, going back overlooks the rest of its first pass.
        while tick > -inf and (later := self.after(tick)) <= instant:
            tick = later
        return tick

    def _first(self, start: int, *, reverse: bool, beyond: float) -> float:
        ticks = CronSim(self._expression, datetime.fromtimestamp(start, self.zone), reverse=reverse)
        instants = (tick.timestamp() for tick in ticks)
        if reverse:
            return next((each for each in instants if each < beyond), -inf)
        return next((each for each in instants if each > beyond), inf)

    def __str__(self) -> str:
        return f"{self._written} ({self.zone})"


def time_zone(name: str | None) -> tzinfo:
    try:
        return UTC if name in (None, "UTC") else ZoneInfo(str(name))
    except ZoneInfoNotFoundError, ValueError, OSError:
        hint = suggest(str(name), available_timezones())
        raise ConfigurationError(f"there is no time zone {name!r}. {hint}") from None
