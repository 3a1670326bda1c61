"""The settings of rate limits and schedules."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from messenger.schema import StrictModel
from messenger.units import Duration


class RateLimitSettings(StrictModel):
    limit: int = Field(ge=1, le=1_000_000_000)
    """At most this many in any stretch of time as long as `per`."""
    per: Duration = Field(gt=0)


class ScheduleSettings(StrictModel):
    message: Annotated[Any, WithJsonSchema({"type": "string"})]
    """Its import path or wire name."""
    body: dict[str, Any] = Field(default={}, repr=False)
    """Its fields."""
    name: str | None = Field(default=None, min_length=1, max_length=200)
    """What workers know it by. Default: the message's name."""
    cron: str | None = None
    timezone: str | None = None
    """For `cron`. Default: UTC."""
    every: Annotated[Duration, Field(ge=0.1)] | None = None
    missed: Literal["skip", "latest", "catch_up"] = "skip"
    """Of the ticks that passed with no worker running: send none, the last, or each."""
    transport: str | None = None
    """Replaces the routing."""

    @model_validator(mode="after")
    def _check_timing(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError("give either `cron` or `every`")
        if self.every and self.timezone:
            raise ValueError("`every` counts real time, so it takes no `timezone`")
        return self


def _entries(schedule: object) -> object:
    if not isinstance(schedule, Mapping):
        return schedule
    if isinstance(schedule.get("message"), str):
        raise ValueError("this is a list, so start each entry with a dash: `- message: ...`")
    return [
        {"message": name, "name": name, **entry} if isinstance(entry, Mapping) else entry
        for name, entry in schedule.items()
    ]


Schedule = Annotated[
    list[ScheduleSettings],
    BeforeValidator(
        _entries, json_schema_input_type=list[ScheduleSettings] | dict[str, dict[str, Any]]
    ),
]
