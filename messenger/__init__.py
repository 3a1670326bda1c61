"""A message bus: declare a `Message`, mark its `@handler`, and `dispatch` it on a `Bus`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from messenger.admin import Stats
    from messenger.batch_status import BatchStatus
    from messenger.bulk import DispatchManyError, Refusal
    from messenger.bus import Bus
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
    from messenger.message import Message
    from messenger.pipeline import CallNext, Middleware
    from messenger.retry import RetryStrategy
    from messenger.shared.cache import Cache
    from messenger.shared.locks import Lock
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

_HOMES = {
    "admin": "Stats",
    "batch_status": "BatchStatus",
    "bulk": "DispatchManyError Refusal",
    "bus": "Bus",
    "shared.cache": "Cache",
    "envelope": "Envelope Status",
    "errors": (
        "BatchError ConfigurationError HandlerFailed HandlerTimeout InvalidMessage "
        "LockTimeout MessageRejected MessageTooLarge MessengerError NoHandler "
        "OutcomeUnknown RoutingError StoreError StoreUnavailable TransportError "
        "TransportUnavailable WorkerCrashed"
    ),
    "events": (
        "Event LifecycleEvent MessageEvent MessageFailed MessageHandled MessageReceived "
        "MessageRetried MessageSent WorkerStarted WorkerStopped"
    ),
    "failed": "FailedMessage ReplayReport",
    "handlers.context": "Context",
    "handlers.decorators": "handler provider",
    "handlers.refs": "ModelNotFound Ref",
    "handlers.signals": "Discard Release Unrecoverable",
    "shared.locks": "Lock",
    "message": "Message",
    "pipeline": "CallNext Middleware",
    "retry": "RetryStrategy",
    "stamps": (
        "DelayStamp Failure HandledStamp HeadersStamp LocalStamp QueueStamp ReceivedStamp "
        "RoutingKeyStamp SentStamp Stamp TransportStamp"
    ),
    "steps": "Batch Chain Step",
    "worker.limits": "Summary",
    "worker.worker": "Worker",
}

if not TYPE_CHECKING:
    # Each name is imported on first use, so that `messenger --help` loads none of them.
    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = getattr(import_module(f"messenger.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'messenger' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
