"""Who may look, and which requests may change anything."""

import hmac
from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from ipaddress import IPv4Address, IPv6Address, ip_address
from time import time
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from messenger.errors import ConfigurationError

Authorize = Callable[[Request], bool | Awaitable[bool]]

CSRF_COOKIE = "messenger_csrf"
SESSION_SECONDS = 12 * 3600
_SHORTEST_TOKEN = 16
_FROM_A_PROXY = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def only_this_machine(request: Request) -> bool:
    """A proxy on this machine would make everybody look local, so what it forwards is refused."""
    is_local = request.client is not None and is_loopback(request.client.host)
    return is_local and not any(name in request.headers for name in _FROM_A_PROXY)


class Access:
    def __init__(
        self, token: str | None, authorize: Authorize | None, hosts: Iterable[str]
    ) -> None:
        if token is None and authorize is None:
            raise ConfigurationError(
                "The dashboard shows payloads and deletes messages, so it needs `token=`, or "
                "your application's own check as `authorize=`."
            )
        if token is not None and len(token := token.strip()) < _SHORTEST_TOKEN:
            raise ConfigurationError(
                f"The dashboard's token needs at least {_SHORTEST_TOKEN} characters. "
                "Make one with `openssl rand -hex 24`."
            )
        self.has_token = token is not None
        self._token = (token or "").encode()
        self._authorize = authorize
        self._hosts = {_host_of(host) for host in ([hosts] if isinstance(hosts, str) else hosts)}
        # Cookies know no ports, and two dashboards on one host must not sign each other out.
        self.session_cookie = f"messenger_session_{self._sign('name')[:4]}"

    async def admit(self, request: Request) -> None:
        """Refuses a name that another site may have pointed at us, and whom the host refuses."""
        host = _host_of(request.headers.get("host", ""))
        if not (host == "localhost" or _address(host) or self._hosts & {host, "*"}):
            raise HTTPException(
                400,
                f"The dashboard does not answer to the name {host!r}. "
                "If it should, give that name in `hosts=` or `--allow-host`.",
            )
        if self._authorize:
            verdict = await run_in_threadpool(self._authorize, request)
            # Only True, as a response or a method that was never called is truthy too.
            if (await verdict if isawaitable(verdict) else verdict) is not True:
                raise HTTPException(403, "You are not allowed to see this dashboard.")

    def is_signed_in(self, request: Request) -> bool:
        if not self.has_token:
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        ends, _, signature = request.cookies.get(self.session_cookie, "").partition(".")
        has_session = _same(signature, self._sign(ends)) and int(ends) > time()
        return has_session or (scheme.lower() == "bearer" and self.is_token(bearer))

    def is_token(self, text: str) -> bool:
        return self.has_token and hmac.compare_digest(text.strip().encode(), self._token)

    def new_session(self) -> str:
        ends = str(int(time()) + SESSION_SECONDS)
        return f"{ends}.{self._sign(ends)}"

    def _sign(self, text: str) -> str:
        return hmac.new(self._token, text.encode(), "sha256").hexdigest()


def require_own_form(request: Request, csrf: str) -> None:
    """The cookie alone would not do, as a page on another port of this host can set it."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    is_ours = (
        site == "same-origin"
        if site
        else origin is None or origin.partition("://")[2] == request.headers.get("host")
    )
    if not (is_ours and csrf and _same(csrf, request.cookies.get(CSRF_COOKIE, ""))):
        raise HTTPException(403, "This form did not come from the dashboard. Reload and try again.")


def _same(one: str, other: str) -> bool:
    return hmac.compare_digest(one.encode(), other.encode())


def _host_of(authority: str) -> str:
    try:
        return urlsplit(authority if "//" in authority else f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None
