"""A message bus: declare a `Message`, mark its `@handler`, and `dispatch` it on a `Bus`."""

# Lazy, so that `messenger --help` loads none of them.
lazy from messenger.admin import Stats
lazy from messenger.batch_status import BatchStatus
lazy from messenger.bulk import DispatchManyError, Refusal
lazy from messenger.bus import Bus
lazy from messenger.envelope import Envelope, Status
lazy from messenger.errors import (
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
lazy from messenger.events import (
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
lazy from messenger.failed import FailedMessage, ReplayReport
lazy from messenger.handlers.context import Context
lazy from messenger.handlers.decorators import handler, provider
lazy from messenger.handlers.refs import ModelNotFound, Ref
lazy from messenger.handlers.signals import Discard, Release, Unrecoverable
lazy from messenger.message import Message
lazy from messenger.pipeline import CallNext, Middleware
lazy from messenger.retry import RetryStrategy
lazy from messenger.shared.cache import Cache
lazy from messenger.shared.locks import Lock
lazy from messenger.stamps import (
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
lazy from messenger.steps import Batch, Chain, Step
lazy from messenger.worker.limits import Summary
lazy from messenger.worker.worker import Worker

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
