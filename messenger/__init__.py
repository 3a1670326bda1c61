"""A message bus: declare a `Message`, mark its `@handler`, and `dispatch` it on a `Bus`."""

from messenger.admin import Stats
from messenger.batch_status import BatchStatus
from messenger.bulk import DispatchManyError, Refusal
from messenger.bus import Bus
from messenger.cache import Cache
from messenger.envelope import Envelope, Status
from messenger.errors import (
    BatchError,
    ConfigurationError,
    HandlerFailed,
    HandlerTimeout,
    InvalidMessage,
    LockTimeout,
    MessageRejected,
    MessageTooLarge,
    MessengerError,
    NoHandler,
    OutcomeUnknown,
    RoutingError,
    StoreError,
    StoreUnavailable,
    TransportError,
    TransportUnavailable,
    WorkerCrashed,
)
from messenger.events import (
    Event,
    LifecycleEvent,
    MessageEvent,
    MessageFailed,
    MessageHandled,
    MessageReceived,
    MessageRetried,
    MessageSent,
    WorkerStarted,
    WorkerStopped,
)
from messenger.failed import FailedMessage, ReplayReport
from messenger.handlers.context import Context
from messenger.handlers.decorators import handler, provider
from messenger.handlers.refs import ModelNotFound, Ref
from messenger.handlers.signals import Discard, Release, Unrecoverable
from messenger.locks import Lock
from messenger.message import Message
from messenger.pipeline import CallNext, Middleware
from messenger.retry import RetryStrategy
from messenger.stamps import (
    DelayStamp,
    Failure,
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
from messenger.steps import Batch, Chain, Step
from messenger.worker.limits import Summary
from messenger.worker.worker import Worker

__all__ = [
    "Batch",
    "BatchError",
    "BatchStatus",
    "Bus",
    "Cache",
    "CallNext",
    "Chain",
    "ConfigurationError",
    "Context",
    "DelayStamp",
    "Discard",
    "DispatchManyError",
    "Envelope",
    "Event",
    "FailedMessage",
    "Failure",
    "HandledStamp",
    "HandlerFailed",
    "HandlerTimeout",
    "HeadersStamp",
    "InvalidMessage",
    "LifecycleEvent",
    "LocalStamp",
    "Lock",
    "LockTimeout",
    "Message",
    "MessageEvent",
    "MessageFailed",
    "MessageHandled",
    "MessageReceived",
    "MessageRejected",
    "MessageRetried",
    "MessageSent",
    "MessageTooLarge",
    "MessengerError",
    "Middleware",
    "ModelNotFound",
    "NoHandler",
    "OutcomeUnknown",
    "QueueStamp",
    "ReceivedStamp",
    "Ref",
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
    "Step",
    "StoreError",
    "StoreUnavailable",
    "Summary",
    "TransportError",
    "TransportStamp",
    "TransportUnavailable",
    "Unrecoverable",
    "Worker",
    "WorkerCrashed",
    "WorkerStarted",
    "WorkerStopped",
    "handler",
    "provider",
]
