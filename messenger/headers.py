"""Our headers on the wire, version 1. docs/formats.md specifies them.

A message on its first attempt, with no stamps, carries `type` alone.
"""

import json
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from messenger.errors import UndecodableMessage
from messenger.schema import summarize
from messenger.transport import Headers

TYPE = "type"
STATE = "x-messenger"
FAILURE = "x-messenger-failure"
CORRELATION = "x-correlation-id"
CAUSATION = "x-causation-id"

MAX_BYTES = 8 * 1024
# Kept free at dispatch, so that there is always room to say why a message failed.
FAILURE_RESERVE = 1024
# A broker's limit is 128 KiB or so, and a sender that has used it all leaves us none.
_MAX_FOREIGN_BYTES = 64 * 1024


class State(BaseModel):
    """What a message remembers from one delivery to the next."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    v: Literal[1]
    attempt: int = Field(default=1, ge=1)
    releases: int = Field(default=0, ge=0)
    crashes: int = Field(default=0, ge=0)
    """How often it has come back unsettled, besides what the broker counts."""
    since: int | None = None
    """When it first failed, in epoch milliseconds."""
    due: int | None = Field(default=None, lt=2**47)
    """When a delay that is too long for one send ends, in epoch milliseconds."""
    skip: frozenset[str] = frozenset()
    """Digests of the handlers that this copy is not for."""
    bus: str | None = None
    stamps: tuple[tuple[str, dict[str, Any]], ...] = ()
    turns: dict[str, float] | None = None
    """When its turn is, by the digest of each rate limit for which it waits."""
    awaits_store: bool = False
    """It was released for an outage of the store, and is not to run until that is over."""
    unique: str | None = Field(default=None, max_length=64)
    """The key that it holds in the store."""
    chain: int | None = Field(default=None, ge=0)
    """The length of its own JSON, after which the body holds the rest. 0 if there is no rest."""
    caught: bool = False
    """Its chain's `catch` has been sent for it."""
    batch: str | None = Field(default=None, max_length=255)
    member: str | None = Field(default=None, pattern="^[0-9a-f]{8}$")
    """Its place in the batch. A callback has none."""

    def but(self, **changes: object) -> State:
        return self.model_copy(update=changes)


FRESH = State.model_construct(v=1)


class Failure(BaseModel):
    """Why a message is parked, and where a replay sends it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    v: Literal[1] = 1
    transport: str
    queue: str
    attempts: int
    failed_at: AwareDatetime
    handlers: tuple[str, ...] = ()
    error: str
    traceback: str = ""


def read_state(headers: Headers) -> State:
    text = headers.get(STATE)
    if text is None:
        return FRESH
    try:
        return State.model_validate_json(text)
    except ValidationError as invalid:
        if _is_newer(text):
            raise UndecodableMessage(
                "A newer version of Messenger wrote this message. Upgrade, then replay it."
            ) from None
        raise UndecodableMessage(f"Its {STATE} header is malformed: {summarize(invalid)}") from None


def with_state(headers: Headers, state: State) -> Headers:
    changed = {key: value for key, value in _bounded(headers).items() if key != STATE}
    text = state.model_dump_json(exclude_defaults=True)
    if text != '{"v":1}':
        changed[STATE] = text
    return changed


def read_failure(headers: Headers) -> Failure | None:
    try:
        return Failure.model_validate_json(headers[FAILURE]) if FAILURE in headers else None
    except ValidationError:
        return None


def with_failure(headers: Headers, failure: Failure) -> Headers:
    """Add the failure, with its texts cut until our headers fit their limit."""
    headers = _bounded(headers)
    used = size({key: headers[key] for key in (TYPE, STATE) if key in headers})
    room = max(MAX_BYTES - used, FAILURE_RESERVE) - len(FAILURE)
    keep = room
    while True:
        cut = {
            "handlers": failure.handlers[: max(1, keep // 400)],
            "error": _cut(failure.error, keep // 3),
            "traceback": _cut(failure.traceback, keep * 2 // 3),
        }
        text = failure.model_copy(update=cut).model_dump_json()
        if len(text.encode()) <= room or keep < 100:
            return {**headers, FAILURE: text}
        keep = keep * 4 // 5


def for_replay(headers: Headers) -> Headers:
    """The headers of a parked message as they go back: no failure, and attempts start again."""
    headers = {key: value for key, value in headers.items() if key != FAILURE}
    try:
        state = read_state(headers)
    except UndecodableMessage:
        return headers if _is_newer(headers[STATE]) else with_state(headers, FRESH)
    return with_state(headers, state.but(attempt=1, releases=0, crashes=0, since=None))


def size(headers: Headers) -> int:
    return sum(len(f"{k}{v}".encode(errors="backslashreplace")) for k, v in headers.items())


def _bounded(headers: Headers) -> Headers:
    if size(headers) <= _MAX_FOREIGN_BYTES:
        return headers
    kept: Headers = {}
    room = _MAX_FOREIGN_BYTES
    for key in sorted(headers, key=lambda key: (key not in (TYPE, STATE), len(str(headers[key])))):
        if (needed := size({key: headers[key]})) <= room:
            kept[key] = headers[key]
            room -= needed
    return kept


def _cut(text: str, length: int) -> str:
    """Both ends matter: a traceback starts with its handler and ends with its cause."""
    if len(text) <= length:
        return text
    return f"{text[: length // 3]} [...] {text[-(length * 2 // 3) :]}"


def _is_newer(text: Any) -> bool:
    try:
        return bool(json.loads(text)["v"] > 1)
    except ValueError, TypeError, KeyError, RecursionError:
        return False
