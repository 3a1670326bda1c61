"""Durations and sizes, as Python code gives them and as people write them."""

import re
from datetime import timedelta
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator, ValidationInfo, WithJsonSchema

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_LONGEST_TEXT = 100
_NUMBER = r"\d+(?:\.\d+)?"
_DURATION_PART = re.compile(rf"({_NUMBER})\s*(ms|min|[smhdw])\s*")
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])i?)?b?")

# A thousand years: as milliseconds it still fits every broker's integers and every datetime.
LONGEST = 1000 * 365 * 86400.0


def to_seconds(duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise ValueError(f"a duration is a number of seconds or a timedelta, not {duration!r}")
    if not 0 <= seconds <= LONGEST:
        raise ValueError(f"a duration must be between zero and 1000 years, not {duration!r}")
    return float(seconds)


def parse_duration(value: object, bare_unit: float | None = None) -> float:
    """Seconds in `500ms` or `1h30m`. A bare number counts in `bare_unit`, if there is one."""
    if isinstance(value, timedelta):
        return to_seconds(value)
    text = str(value).strip().lower()
    if len(text) > _LONGEST_TEXT:
        raise ValueError("this is too long for a duration; write it like 500ms, 10s or 2h")
    if isinstance(value, float) or re.fullmatch(_NUMBER, text):
        if bare_unit is None and float(text) != 0:
            raise ValueError(f"a duration needs a unit: write {text}s or {text}ms")
        return to_seconds(float(text) * (bare_unit or 0))
    if not text or _DURATION_PART.sub("", text):
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 10s, 5m, 2h or 1d")
    return to_seconds(sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text)))


def parse_size(value: object) -> int:
    """Bytes in `4096`, `512k` or `16MiB`. Every prefix counts in 1024s."""
    match = _SIZE.fullmatch(str(value).strip().lower()[:_LONGEST_TEXT])
    if not match:
        raise ValueError(f"{value!r} is not a size; write it like 512k, 128M or 1G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "m", "s"):
        if seconds >= _SECONDS[unit]:
            return f"{round(seconds / _SECONDS[unit], 2):g}{unit}"
    return f"{round(seconds * 1000, 1):g}ms"


def _validate_duration(value: object, info: ValidationInfo, symfony_unit: float | None) -> float:
    dialect = (info.context or {}).get("dialect", "python")
    return parse_duration(value, {"python": 1, "yaml": None, "symfony": symfony_unit}[dialect])


_DURATION_SCHEMA = WithJsonSchema(
    {"type": ["string", "number"], "examples": ["500ms", "10s", "5m", "1h"]}
)

# In Python a bare number is seconds. In YAML it is refused, unless the file is Symfony's and
# Symfony has the same key.
Duration = Annotated[
    float, BeforeValidator(partial(_validate_duration, symfony_unit=None)), _DURATION_SCHEMA
]
RetryDuration = Annotated[
    float, BeforeValidator(partial(_validate_duration, symfony_unit=0.001)), _DURATION_SCHEMA
]
# For options that brokers' own URLs spell in bare seconds, such as `?heartbeat=30`.
Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(value, bare_unit=1))]
Size = Annotated[
    int,
    BeforeValidator(parse_size),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["512k", "16MiB"]}),
]
