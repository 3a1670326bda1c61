"""What the dashboard may show of a message: no secret, and not too much."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote_plus

from pydantic import SecretStr
from pydantic_core import from_json, to_json

from messenger.dashboard.secret_names import is_secret_type, plain, secret_fields, sounds_secret
from messenger.dsn import Dsn
from messenger.errors import ConfigurationError
from messenger.failed import FailedMessage
from messenger.wiring.application import Application

MASK = "••••••"
MOST_BYTES = 256 * 1024
"""Of a body, only so much is read."""

_HIDDEN = b"This body is not shown: it may hold a secret, and has no JSON fields to tell it by."
_DEEPEST = 60
# Any stretch this long of a secret is masked, as errors often quote one cut short.
_STRETCH = 8
_SHORTEST_SECRET = 3
_CREDENTIALS = re.compile(r"(?<=://)[^\s/]+(?=@)|(?<=[Bb]earer )[\w.~+/=-]{8,}")
_NAMED = re.compile(r"""(?<![\w-])([\w-]{3,64})\\*["']?(?: ?=>? ?|: ?)""")
_VALUE = re.compile(
    r"""(?:\w{1,20}\(|b)?\\*(?:"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?)\)?"""
    r"""|\[[^]\n]*]?|\{[^}\n]*}?|(?:(?:Basic|Bearer|Token) )?[^\s&,;"')]+"""
)
_EXCEPTION = re.compile(r"\w*(Error|Exception): |([A-Z][a-z]+){2,}: ")
_NAME = re.compile(r"\w+")

IsSecret = Callable[[str], bool]


class Masker:
    def __init__(self, application: Application) -> None:
        self._application = application
        settings = application.settings
        dsns = [settings.store, settings.outbox, settings.mailer]
        dsns += [transport.dsn for transport in settings.transports.values()]
        self._passwords = [password for dsn in dsns if dsn for password in _passwords_in(dsn)]
        for transport in settings.transports.values():
            self._passwords += _secrets_in(transport.options, sounds_secret)

    def text(self, text: str) -> str:
        return _Scrubber(self._passwords, sounds_secret).clean(text)

    def message(self, message: FailedMessage, *, with_body: bool = True) -> FailedMessage:
        """Its body is then compact JSON, or else text."""
        catalog = self._application.code.catalog
        found = catalog.find(message.type) if message.type else None
        classes = [found] if found else []
        if not found or b'"$chain"' in message.body:  # Any class may be in there.
            classes += catalog.classes
        names = frozenset[str]().union(*map(secret_fields, classes))

        def is_secret(name: str) -> bool:
            return plain(name) in names or sounds_secret(name)

        start = message.body[:MOST_BYTES].decode(errors="backslashreplace").removeprefix("\ufeff")
        data = _parsed(start, is_cut=len(message.body) > MOST_BYTES)
        goes_by_position = bool(names) and isinstance(data, list)  # As Celery's arguments do.
        if goes_by_position or (found and is_secret_type(found)):
            data = {"secret": data or start}
        scrubber = _Scrubber([*self._passwords, *_secrets_in(data, is_secret)], is_secret)
        if not with_body:
            body = b""
        elif data is not None:
            body = to_json(_masked(data, is_secret, scrubber))
        elif names or any(map(is_secret, set(_NAME.findall(start)))):
            body = _HIDDEN
        else:
            body = scrubber.clean(start).encode()
        return replace(
            message,
            error=scrubber.clean(message.error),
            traceback=scrubber.clean(message.traceback),
            body=body,
        )


class _Scrubber:
    """Masks, in free text, the secrets that it knows and whatever looks like one."""

    def __init__(self, secrets: Iterable[str], is_secret: IsSecret) -> None:
        self._is_secret = is_secret
        self._stretches: dict[int, set[str]] = {}
        for secret in set(secrets):
            for form in {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote_plus(secret)}:
                if (size := min(len(form), _STRETCH)) >= _SHORTEST_SECRET:
                    stretches = self._stretches.setdefault(size, set())
                    stretches.update(form[i : i + size] for i in range(len(form) - size + 1))

    def clean(self, text: str) -> str:
        parts, shown_from = list[str](), 0
        for start, end in sorted(self._spans(text)):
            if start > shown_from or not parts:
                parts += (text[shown_from:start], MASK)
            shown_from = max(shown_from, end)
        return "".join((*parts, text[shown_from:]))

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for size, stretches in self._stretches.items():
            starts = range(len(text) - size + 1)
            yield from [(i, i + size) for i in starts if text[i : i + size] in stretches]
        yield from (match.span() for match in _CREDENTIALS.finditer(text))
        reached = 0
        for named in _NAMED.finditer(text):
            is_wanted = named.start() >= reached and not _EXCEPTION.fullmatch(named[0])
            value = is_wanted and self._is_secret(named[1]) and _VALUE.match(text, named.end())
            if value:
                reached = value.end()
                yield value.span()


def _parsed(text: str, is_cut: bool = False) -> Any:
    """An object or array, or else None."""
    if text.lstrip()[:1] in ("{", "["):
        with suppress(ValueError):
            return from_json(text, allow_partial="trailing-strings" if is_cut else False)
    return None


def _secrets_in(data: Any, is_secret: IsSecret, within: bool = False, depth: int = 0) -> list[str]:
    # JSON in a string is how a chain carries its later steps.
    inner = _parsed(data, is_cut=True) if isinstance(data, str) else data
    found = [str(data)] if within and type(data) in (str, int, float) else []
    if depth < _DEEPEST and isinstance(inner, dict | list):
        for key, value in inner.items() if isinstance(inner, dict) else (("", v) for v in inner):
            found += _secrets_in(
                value, is_secret, within or (key != "" and is_secret(key)), depth + 1
            )
    return found


def _masked(data: Any, is_secret: IsSecret, scrubber: _Scrubber, depth: int = 0) -> Any:
    def inside(value: Any) -> Any:
        return _masked(value, is_secret, scrubber, depth + 1) if depth < _DEEPEST else MASK

    if isinstance(data, dict):
        return {
            key: MASK if value is not None and is_secret(key) else inside(value)
            for key, value in data.items()
        }
    if isinstance(data, list):
        return list(map(inside, data))
    if isinstance(data, str):
        if inner := _parsed(data) or (data.startswith('{"') and _parsed(data, is_cut=True)):
            return inside(inner)
        return scrubber.clean(data)
    return data


def _passwords_in(text: SecretStr) -> list[str]:
    try:
        dsn = Dsn.parse(text.get_secret_value())
    except ConfigurationError:
        return []
    return [dsn.password or "", *_secrets_in(dsn.query, sounds_secret)]
