"""Events, and those by which the bus tells of its own work."""

from typing import Any

from pydantic import ConfigDict

from messenger.message import Message


class Event(Message):
    """A message with any number of listeners. One that returns False stops the later ones."""


class LifecycleEvent(Event):
    """Stays in its process, and reaches only listeners that name it or one of these bases."""

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True)


class WorkerStarted(LifecycleEvent):
    transports: tuple[str, ...]


class WorkerStopped(LifecycleEvent):
    transports: tuple[str, ...]
    reason: str


class MessageEvent(LifecycleEvent):
    id: str
    type: str
    transport: str
    attempt: int = 1
    message: Any = None
    """None where this process has only its bytes."""


class MessageSent(MessageEvent):
    """The transport has confirmed it."""


class MessageReceived(MessageEvent):
    """A worker is about to run its handlers."""


class MessageHandled(MessageEvent):
    seconds: float


class MessageRetried(MessageEvent):
    error: BaseException
    delay: float


class MessageFailed(MessageEvent):
    """It is parked."""

    error: BaseException
