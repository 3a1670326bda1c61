"""Connection strings. The password stays out of every text made from one."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from messenger.errors import ConfigurationError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_ENCODING_HINT = "Percent-encode any of / ? # @ [ ] in the password (%2F %3F %23 %40 %5B %5D)."


@dataclass(frozen=True)
class Dsn:
    scheme: str
    user: str | None
    password: str | None = field(repr=False)
    host: str | None
    port: int | None
    path: str
    """As written, still percent-encoded, so that `%2f` can be told from `/`."""
    query: dict[str, Any] = field(repr=False)
    """`a[b]=c` is read as `{"a": {"b": "c"}}`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if not _SCHEME.match(text):
            raise ConfigurationError(
                "this is not a DSN. One starts with a scheme, as in amqp://localhost "
                "or sqlite:///var/messenger.db"
            )
        try:
            url = urlsplit(text, allow_fragments=False)
            port = url.port
        except ValueError:
            raise ConfigurationError(
                f"the DSN's host or port cannot be read; it takes one of each. {_ENCODING_HINT}"
            ) from None
        if url.scheme != "sqlite" and "@" in url.path + url.query:
            # Part of the password would be taken for the host, and shown as the host.
            raise ConfigurationError(f"the DSN has an @ after its host. {_ENCODING_HINT}")
        return cls(
            scheme=url.scheme,
            user=None if url.username is None else unquote(url.username),
            password=None if url.password is None else unquote(url.password),
            host=url.hostname and unquote(url.hostname),
            port=port,
            path=url.path,
            query=_nest(parse_qsl(url.query)),
        )

    def __str__(self) -> str:
        # A lone name before the @ may be a password, as Symfony writes Redis's.
        user = f"{self.user or ''}:***@" if self.password else "***@" if self.user else ""
        host = f"[{self.host}]" if self.host and ":" in self.host else self.host or ""
        port = f":{self.port}" if self.port else ""
        return f"{self.scheme}://{user}{host}{port}{self.path}"


def _nest(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    query: dict[str, Any] = {}
    for key, value in pairs:
        *parents, leaf = re.findall(r"[^\[\]]+", key) or [key]
        level = query
        for parent in parents:
            if not isinstance(level.get(parent), dict):
                level[parent] = {}
            level = level[parent]
        level[leaf] = value
    return query
