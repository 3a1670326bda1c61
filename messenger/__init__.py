"""A message bus: declare a `Message`, mark its `@handler`, and `dispatch` it on a `Bus`."""

from messenger.admin import Stats
from messenger.bulk import DispatchManyError, Refusal
from messenger.bus import Bus
from messenger.envelope import Envelope, Status
from messenger.errors import (
    ConfigurationError,
    HandlerFailed,
    HandlerTimeout,
    InvalidMessage,
    MessageRejected,
    MessageTooLarge,
    MessengerError,
    NoHandler,
    OutcomeUnknown,
    RoutingError,
    TransportError,
    TransportUnavailable,
    WorkerCrashed,
)
from messenger.failed import FailedMessage, ReplayReport
from messenger.handlers.context import Context
from messenger.handlers.decorators import handler, provider
from messenger.handlers.signals import Discard, Release, Unrecoverable
from messenger.message import Message
from messenger.pipeline import CallNext, Middleware
from messenger.retry import RetryStrategy
from messenger.stamps import (
    DelayStamp,
    HandledStamp,
    HeadersStamp,
    LocalStamp,
    QueueStamp,
    ReceivedStamp,
    RoutingKeyStamp,
    SentStamp,
    Stamp,
    TransportStamp,
)
from messenger.worker.limits import Summary
from messenger.worker.worker import Worker

__all__ = [
    "Bus",
    "CallNext",
    "ConfigurationError",
    "Context",
    "DelayStamp",
    "Discard",
    "DispatchManyError",
    "Envelope",
    "FailedMessage",
    "HandledStamp",
    "HandlerFailed",
    "HandlerTimeout",
    "HeadersStamp",
    "InvalidMessage",
    "LocalStamp",
    "Message",
    "MessageRejected",
    "MessageTooLarge",
    "MessengerError",
    "Middleware",
    "NoHandler",
    "OutcomeUnknown",
    "QueueStamp",
    "ReceivedStamp",
    "Refusal",
    "Release",
    "ReplayReport",
    "RetryStrategy",
    "RoutingError",
    "RoutingKeyStamp",
    "SentStamp",
    "Stamp",
    "Stats",
    "Status",
    "Summary",
    "TransportError",
    "TransportStamp",
    "TransportUnavailable",
    "Unrecoverable",
    "Worker",
    "WorkerCrashed",
    "handler",
    "provider",
]
