"""Connection strings. The password stays out of every text made from one."""

import re
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from messenger.errors import ConfigurationError

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
_AUTHORITY = re.compile(r"(?P<start>[^/]*//(?:[^/?]*@)?)(?P<hosts>[^/?]*)(?P<end>.*)", re.DOTALL)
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
    other_hosts: tuple[tuple[str, int | None], ...] = ()
    """Those after the first, in `scheme://one:1,two:2/path`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if not _SCHEME.match(text):
            raise ConfigurationError(
                "this is not a DSN. One starts with a scheme, as in amqp://localhost "
                "or sqlite:///var/messenger.db"
            )
        try:
            first, others = _split_hosts(text)
            url = urlsplit(first, allow_fragments=False)
            port = url.port
        except ValueError:
            raise ConfigurationError(
                "the DSN's host or port cannot be read. Write host:port, or several with commas "
                f"between them. {_ENCODING_HINT}"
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
            other_hosts=others,
        )

    def __str__(self) -> str:
        # A lone name before the @ may be a password, as Symfony writes Redis's.
        user = (
            f"{quote(self.user or '', safe='')}:***@"
            if self.password
            else "***@"
            if self.user
            else ""
        )
        hosts = ",".join(
            (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
            for host, port in ((self.host or "", self.port), *self.other_hosts)
        )
        return f"{self.scheme}://{user}{hosts}{self.path}"


def _split_hosts(text: str) -> tuple[str, tuple[tuple[str, int | None], ...]]:
    """The DSN with its first host alone, and the other hosts."""
    parts = _AUTHORITY.fullmatch(text)
    if not parts or "," not in parts["hosts"]:
        return text, ()
    first, *rest = (host.strip() for host in parts["hosts"].split(","))
    others = [urlsplit(f"//{host}") for host in rest]
    if not first or not all(other.hostname for other in others):
        raise ValueError("a host is missing")
    return parts["start"] + first + parts["end"], tuple((str(o.hostname), o.port) for o in others)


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
