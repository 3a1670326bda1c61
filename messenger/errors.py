"""The errors that Messenger raises."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches


class MessengerError(Exception):
    """Base of our errors. Its text is written for a person and never holds a password."""


class ConfigurationError(MessengerError):
    """A setting, handler or provider is wrong. `path` is the setting at fault, if one is."""

    is_placed = False
    """Whether its text already says where the setting is."""

    def __init__(self, problem: str, path: Iterable[str | int] = ()) -> None:
        # A DSN written where a name belongs would be quoted back, password and all.
        super().__init__(re.sub(r"://\S*@", "://***@", problem))
        self.path = tuple(path)


class InvalidMessage(MessengerError, ValueError):
    """What was dispatched is not a message, or a worker could not have read it back."""


class MessageTooLarge(InvalidMessage):
    """The body or the headers are over their limit."""


class UndecodableMessage(MessengerError):
    """What came from a queue is not a message that this worker can read."""


class RoutingError(MessengerError, ValueError):
    """The dispatch names a destination or a time that cannot be honoured."""


class NoHandler(MessengerError):
    """The message has to be handled here, and no handler takes it."""


class HandlerTimeout(MessengerError, TimeoutError):
    """A handler ran past its `timeout`."""


class HandlerOverran(HandlerTimeout):
    """And it is still running: it ends only with its process."""


class WorkerCrashed(MessengerError):
    """The worker died each time that it ran this message, with nothing else running."""


class HandlerFailed(MessengerError):
    """Several handlers of one message failed. `errors` maps their names to what they raised."""

    def __init__(self, errors: Mapping[str, BaseException]) -> None:
        causes = "; ".join(f"{name} raised {describe(error)}" for name, error in errors.items())
        super().__init__(f"{len(errors)} handlers failed: {causes}")
        self.errors = dict(errors)
        self.__cause__ = BaseExceptionGroup("handlers failed", list(errors.values()))


class TransportError(MessengerError):
    """A transport could not do what was asked."""


class TransportUnavailable(TransportError):
    """The broker cannot be reached just now. A message that was being sent was not sent."""


class MessageRejected(TransportError):
    """The broker refused the message, or had no queue to put it in."""


class OutcomeUnknown(TransportError):
    """The broker may or may not have the message. Send it again with `id=error.id`."""

    def __init__(self, reason: str, id: str) -> None:
        super().__init__(reason, id)
        self.reason = reason
        self.id = id

    def __str__(self) -> str:
        return (
            f"{self.reason} The message may still arrive; to be sure that it does, "
            f"dispatch it again with id={self.id!r}."
        )


class StoreError(MessengerError):
    """The store could not do what was asked."""


class StoreUnavailable(StoreError):
    """The store cannot be reached just now. A write may or may not have happened."""


class LockTimeout(MessengerError, TimeoutError):
    """A lock was still taken when the wait for it ended."""


class BatchError(MessengerError):
    """There is no such batch, or it can take no more members."""


def is_passing(error: BaseException) -> bool:
    """True for an outage, which is waited out, as against a refusal."""
    return isinstance(error, TransportUnavailable | OutcomeUnknown | StoreError)


def require(kind: str, name: str, known: Mapping[str, object], asker: str | None = None) -> str:
    if name not in known:
        who = f", which {asker} asks for" if asker else ""
        raise ConfigurationError(f"there is no {kind} {name!r}{who}. {suggest(name, known)}")
    return name


def describe(error: BaseException) -> str:
    """The error's class and text, even where its own `__str__` is broken."""
    try:
        text = str(error)
    except Exception:
        text = "<unprintable>"
    text = text.encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the likeliest of the choices, or else all of them."""
    names = sorted(choices)
    if close := get_close_matches(wrong, names, n=1):
        return f"Did you mean {close[0]!r}?"
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"
