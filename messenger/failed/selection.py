"""Which parked messages are meant: roughly for a server, and exactly here."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TypedDict

from pydantic_core import from_json, to_json

from messenger.failed.message import FailedMessage, Place, id_in
from messenger.transport import Position, Sieve

View = Callable[[FailedMessage], FailedMessage]

# What no program's JSON escapes, so that a server finds it in the stored bytes.
_PLAIN = re.compile(r"[a-z0-9]+(?:[_.@-]+[a-z0-9]+)*")
_MOST_WORDS = 4
_MOST_IDS = 1000


class Selection(TypedDict, total=False):
    type: str | None
    """The name on the wire, or its last part."""
    since: datetime | None
    transport: str | None
    """Where they failed, or the failure transport that holds them."""
    batch: str | None
    search: str | None
    """Words, in any case. Each is part of the id, type, handlers, error or traceback, or else
    whole in the body."""
    refs: Collection[str] | None
    """Each message's `ref`. Reading ends as soon as they are all found."""
    places: Collection[Place] | None
    """Look only in these."""


class Matcher:
    def __init__(self, ids: Sequence[str], selection: Selection, view: View | None = None) -> None:
        if unknown := selection.keys() - Selection.__annotations__.keys():
            raise TypeError(f"there is no filter {min(unknown)!r}; ids are given by position")
        self._ids = set(ids)
        self.selection = selection
        self.view = view
        self._terms = {t: _whole(t) for t in (selection.get("search") or "").lower().split()}
        refs = selection.get("refs")
        self._refs = None if refs is None else set(refs)
        self._unfound = set(refs or ())

    @property
    def has_all(self) -> bool:
        return self._refs is not None and not self._unfound

    @property
    def narrows(self) -> bool:
        filters = (
            self.selection.get(key) for key in ("type", "since", "transport", "batch", "refs")
        )
        return bool(self._ids or self._terms or any(filters))

    def sieve(self, place: Place, newest_first: bool, after: Position | None) -> Sieve:
        given = self.selection
        origin = None if given.get("transport") == place.transport else given.get("transport")
        texts = filter(None, (*self._terms, given.get("type"), given.get("batch"), origin))
        words = {word for text in texts for word in _PLAIN.findall(text.lower())}
        ids = self._ids or set(map(id_in, self._refs or ()))
        can_send = len(ids) <= _MOST_IDS and all(id.isascii() and id.isprintable() for id in ids)
        return Sieve(
            ids=tuple(ids) if can_send else (),
            words=tuple(sorted(words, key=len, reverse=True)[:_MOST_WORDS]),
            newest_first=newest_first,
            after=after,
        )

    def take(self, message: FailedMessage, place: Place) -> FailedMessage | None:
        """The message in its view, if it is wanted. What the view hides is not searched."""
        if not (self._fits(message, place) and self._mentions(message)):
            return None
        if self.view and not self._mentions(message := self.view(message)):
            return None
        if self._unfound:
            self._unfound.discard(message.ref)
        return message

    def _fits(self, message: FailedMessage, place: Place) -> bool:
        given = self.selection
        name, since = given.get("type"), given.get("since")
        return (
            (not self._ids or message.id in self._ids)
            and (self._refs is None or message.ref in self._refs)
            and (name is None or f".{message.type}".endswith((f".{name}", f"\\{name}")))
            and (since is None or (message.failed_at is not None and message.failed_at >= since))
            and given.get("transport") in (None, message.transport, place.transport)
            and given.get("batch") in (None, message.batch)
        )

    def _mentions(self, message: FailedMessage) -> bool:
        if not self._terms:
            return True
        parts = (message.id, message.type or "", message.error, message.traceback)
        text = "\n".join((*parts, *message.handlers)).lower()
        rest = [whole for term, whole in self._terms.items() if term not in text]
        body = _unescaped(message.body).lower() if rest else ""
        return all(whole.search(body) for whole in rest)


def _whole(term: str) -> re.Pattern[str]:
    """If parts of words matched, a search's duration would give a secret away letter by letter."""
    text = re.escape(term)
    start = rf"(?:(?<![a-z0-9]{text})|(?<=\\[nrt]{text}))" if _PLAIN.match(term) else ""
    return re.compile(text + start + ("(?![a-z0-9])" if _PLAIN.match(term[-1]) else ""))


def _unescaped(body: bytes) -> str:
    if b"\\u" in body or b"\\/" in body:
        with suppress(ValueError):
            body = to_json(from_json(body))
    return body.decode(errors="replace")
