"""The settings. Their keys are Symfony Messenger's, and these models give the JSON Schema."""

import re
import signal
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
    WithJsonSchema,
    field_validator,
)

from messenger.retry import RetryStrategy
from messenger.schema import Names, StrictModel, listed
from messenger.settings import php
from messenger.settings.features import RateLimitSettings, Schedule
from messenger.units import Duration, Size

DEFAULT_BUS = "default"

_NAME_PATTERN = r"^[A-Za-z0-9_.:-]{1,64}$"
_STRING = {"type": "string"}
# In YAML these are import paths. In Python they may be the objects themselves.
_Sources = Annotated[
    list[Any],
    BeforeValidator(listed),
    WithJsonSchema({"anyOf": [_STRING, {"type": "array", "items": _STRING}]}),
]
_Stack = Annotated[
    list[Annotated[Any, AfterValidator(php.check_middleware)]],
    BeforeValidator(listed),
    WithJsonSchema({"type": "array", "items": {"type": ["string", "object"]}}),
]


_Serializer = Annotated[
    Any, AfterValidator(php.serializer_name), WithJsonSchema({"type": ["string", "object"]})
]


class TransportSettings(StrictModel):
    dsn: SecretStr
    """Where the broker is: amqp://, redis://, sqlite:///, postgresql://, sqs:// and so on."""
    options: dict[str, Any] = Field(default={}, repr=False)
    """The backend's own options, such as `queues`, `exchange`, `auto_setup` and `lease`."""
    retry_strategy: RetryStrategy = Field(default_factory=RetryStrategy)
    failure_transport: str | None = None
    """Replaces the top-level one."""
    timeout: Annotated[Duration, Field(gt=0)] | None = None
    """How long a handler may run, unless it has a timeout of its own."""
    rate_limiter: str | None = None
    """One of the `rate_limits`, which every message from this transport then obeys."""
    serializer: _Serializer = None
    """Replaces the top-level one."""
    default_type: str | None = None
    """The wire name of messages that arrive with none."""
    send_timeout: Annotated[Duration, Field(gt=0)] | None = None
    """Replaces the top-level one."""
    max_body_size: Size | None = None
    """Replaces the top-level one."""

    @field_validator("retry_strategy")
    @classmethod
    def _check_service(cls, strategy: RetryStrategy) -> RetryStrategy:
        php.refuse_class(strategy.service, "a strategy written in Python")
        return strategy


class DefaultMiddleware(StrictModel):
    enabled: bool = True
    """If false, the bus sends or handles only if its stack lists send_message or handle_message."""
    allow_no_handlers: bool = False
    allow_no_senders: bool = True
    """If false, dispatching a message that has no route is an error."""


def _expand_default_middleware(value: object) -> object:
    if value == "allow_no_handlers":
        return {"allow_no_handlers": True}
    return {"enabled": value} if isinstance(value, bool | str) else value


_DefaultMiddleware = Annotated[
    DefaultMiddleware,
    BeforeValidator(
        _expand_default_middleware, json_schema_input_type=DefaultMiddleware | bool | str
    ),
]


class BusSettings(StrictModel):
    middleware: _Stack = Field(default=[])
    """Runs inside the top-level `middleware`."""
    default_middleware: _DefaultMiddleware | None = None


def _senders(value: object) -> object:
    senders = value.get("senders") if isinstance(value, Mapping) else value
    if not senders:
        raise ValueError("name at least one transport, or remove the rule to handle it inline")
    return senders


def _signal(value: object) -> signal.Signals:
    name = str(value).upper()
    for known in signal.Signals:
        is_named = name in (known.name, known.name.removeprefix("SIG"), str(known.value))
        if is_named and known.name not in ("SIGKILL", "SIGSTOP"):
            return known
    raise ValueError(f"{value!r} is not a signal that can be caught; write one like SIGTERM")


def _check_name(name: str) -> str:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise ValueError(
            "brokers take few characters in a name. Use up to 64 of a-z A-Z 0-9 _ . : -"
        )
    return name


_Name = Annotated[
    str, AfterValidator(_check_name), WithJsonSchema({"pattern": _NAME_PATTERN, **_STRING})
]
_Transport = Annotated[
    TransportSettings,
    BeforeValidator(
        lambda value: {"dsn": value} if isinstance(value, str) else value,
        json_schema_input_type=TransportSettings | str,
    ),
]
_Senders = Annotated[
    Names, BeforeValidator(_senders, json_schema_input_type=Names | dict[str, Names])
]
_Bus = Annotated[
    BusSettings,
    BeforeValidator(
        lambda value: value or None, json_schema_input_type=BusSettings | tuple[()] | None
    ),
]
_Signal = Annotated[
    signal.Signals, BeforeValidator(_signal), WithJsonSchema({"type": ["string", "integer"]})
]


class Settings(StrictModel):
    """Messenger's settings."""

    name: _Name | None = None
    """The prefix of every queue and exchange that Messenger names."""
    handlers: _Sources = Field(default=[])
    """Modules or packages in which to find handlers and providers."""
    messages: _Sources = Field(default=[])
    """More modules or packages in which to find messages."""
    transports: dict[str, _Transport] = Field(default={})
    routing: dict[Any, _Senders] = Field(default={})
    """From a message's import path or wire name, a base class or a wildcard, to its transports."""
    middleware: _Stack = Field(default=[])
    """Runs on every bus, at dispatch and again in the worker."""
    default_middleware: _DefaultMiddleware = Field(default_factory=DefaultMiddleware)
    """For each bus that has none of its own."""
    buses: dict[str, _Bus] = Field(default={})
    default_bus: str | None = None
    """Needed when there are several buses."""
    failure_transport: str | None = None
    """Where to park messages, in place of a dead-letter queue beside each queue."""
    store: SecretStr | None = None
    """Where locks, limits, batches and the cache live. Default: the transports' one database."""
    rate_limits: dict[str, RateLimitSettings] = Field(default={})
    keep_batches: Duration = Field(default=7 * 86400, gt=0)
    """How long a finished batch can still be looked up."""
    schedule: Schedule = Field(default=[])
    """Messages that workers send by the clock."""
    outbox: SecretStr | None = None
    """The application's own database, for dispatching inside its transactions."""
    mailer: SecretStr | None = None
    """The SMTP server that takes `SendEmail`."""
    statistics: bool = True
    """Whether workers report to the store, for the dashboard."""
    tracing: bool | None = None
    """Whether to make OpenTelemetry spans. By default: if a tracer provider is installed."""
    serializer: _Serializer = None
    """The format on the wire: `json`, `symfony`, `celery`, or the import path of your own."""
    send_timeout: Duration = Field(default=10, gt=0)
    """How long a dispatch may take before it raises."""
    max_body_size: Size = 16 * 1024 * 1024
    stop_worker_on_signals: list[_Signal] = Field(default=[])
    """By default SIGTERM and SIGINT."""
    enabled: Literal[True] = True
    """Accepted from Symfony files."""
    reset_on_message: bool = True
    """Accepted from Symfony files. Every message starts with fresh context variables."""

    @property
    def stop_signals(self) -> list[signal.Signals]:
        return self.stop_worker_on_signals or [signal.SIGTERM, signal.SIGINT]
