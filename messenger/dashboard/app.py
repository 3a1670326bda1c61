"""The HTTP side. All pages are in one folder and all links are relative, so any prefix works."""

from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from pathlib import Path
from secrets import token_urlsafe
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlencode
from zlib import crc32

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from messenger.bus import Bus
from messenger.dashboard import wording
from messenger.dashboard.access import (
    CSRF_COOKIE,
    SESSION_SECONDS,
    Access,
    Authorize,
    require_own_form,
)
from messenger.dashboard.failures import Failures
from messenger.dashboard.masking import Masker
from messenger.dashboard.pages import Content, Pages
from messenger.dashboard.readings import Readings
from messenger.errors import MessengerError, StoreError, TransportError

_HERE = Path(__file__).parent
_STATIC = {
    "dashboard.css": "text/css",
    "dashboard.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NOTICE_COOKIE = "messenger_notice"
_LONGEST_NOTICE = 300
_LARGEST_FORM = 256 * 1024


class _Route(NamedTuple):
    template: str
    show: Callable[[QueryParams], Awaitable[Content]]
    change: Callable[[QueryParams], Awaitable[str]] | None = None


class Dashboard:
    """An ASGI app. It needs a `token`, an `authorize`, or both, and then asks for both.

    token: what people sign in with.
    authorize: your own check, `def` or `async def`. It gets Starlette's `Request`, and gives True.
    hosts: the names that it answers to, besides `localhost` and IP addresses.
    """

    def __init__(
        self,
        bus: Bus,
        *,
        token: str | None = None,
        authorize: Authorize | None = None,
        hosts: Iterable[str] = (),
    ) -> None:
        self._access = Access(token, authorize, hosts)
        self._application = application = bus.application
        self._masker = Masker(application)
        self._readings = Readings(application)
        pages = Pages(application, self._readings)
        failures = Failures(bus.failed, self._readings, self._masker)
        self._routes = {
            "": _Route("overview", pages.overview, pages.steer),
            "workers": _Route("workers", pages.workers),
            "failed": _Route("failed", failures.listing, failures.change),
            "message": _Route("message", failures.message),
            "batches": _Route("batches", pages.batches, pages.cancel_batch),
            "schedules": _Route("schedules", pages.schedules),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        try:
            await self._access.admit(request)
            response = await self._answer(request)
        except HTTPException as refusal:
            response = PlainTextResponse(refusal.detail, refusal.status_code, refusal.headers)
        except ClientDisconnect:
            return
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        root: str = request.scope.get("root_path", "").rstrip("/")
        path: str = request.scope["path"]
        if root and path == root:
            return RedirectResponse(f"./{quote(root.rpartition('/')[2])}/")
        name = path.removeprefix(f"{root}/") if path.startswith(f"{root}/") else path[1:]
        if name in _STATIC:
            keep = {"Cache-Control": "private, max-age=86400"}
            return Response(_static(name), headers=keep, media_type=_STATIC[name])
        if (route := self._routes.get(name)) is None:
            raise HTTPException(404, "There is no such page.")
        here = f"./{name}?{request.query_params}".removesuffix("?")
        if request.method == "POST":
            return await self._change(request, route, here)
        if request.method not in ("GET", "HEAD"):
            raise HTTPException(405, headers={"Allow": "GET, HEAD, POST"})
        if not self._access.is_signed_in(request):
            return self._page(request, "sign_in", {"is_wrong": False}, 401)
        try:
            return self._page(request, route.template, await route.show(request.query_params))
        except HTTPException as refusal:
            return self._page(request, "problem", {"text": refusal.detail}, refusal.status_code)
        except MessengerError as error:
            text = self._masker.text(str(error))
            status = 503 if isinstance(error, TransportError | StoreError) else 400
            return self._page(request, "problem", {"text": text}, status)

    async def _change(self, request: Request, route: _Route, here: str) -> Response:
        access, form = self._access, await _read_form(request)
        require_own_form(request, form.get("csrf", ""))
        response = RedirectResponse(here, 303)
        if access.is_token(form.get("token", "")):
            _set(request, response, access.session_cookie, access.new_session(), SESSION_SECONDS)
        elif not access.is_signed_in(request):
            return self._page(request, "sign_in", {"is_wrong": "token" in form}, 401)
        elif "sign_out" in form:
            _set(request, response, access.session_cookie, "", 0)
        elif route.change is None:
            raise HTTPException(405, headers={"Allow": "GET, HEAD"})
        else:
            try:
                notice = f"done:{await route.change(form)}"
            except MessengerError as error:
                notice = f"problem:{self._masker.text(str(error))}"
            self._readings.forget()
            _set(request, response, _NOTICE_COOKIE, quote(notice[:_LONGEST_NOTICE], safe=""), 30)
        return response

    def _page(self, request: Request, name: str, content: Content, status: int = 200) -> Response:
        settings, query = self._application.settings, request.query_params
        csrf = request.cookies.get(CSRF_COOKIE) or token_urlsafe(24)
        is_refresh = "x-messenger-refresh" in request.headers
        notice = "" if is_refresh else unquote(request.cookies.get(_NOTICE_COOKIE, ""))
        context: Content = {
            "name": name,
            "app_name": settings.name,
            "has_store": self._application.storage.is_set,
            "has_statistics": settings.statistics,
            "has_token": self._access.has_token,
            "csrf": csrf,
            "notice": notice.partition(":")[::2],
            "query": query,
            "link": lambda page, **changes: _link(page, {**query, **changes}),
            "is_live": status == 200,
            **content,
            "problems": [self._masker.text(text) for text in content.get("problems", ())],
        }
        html = _templates().get_template(f"{name}.html").render(context)
        response = Response(html.encode(errors="backslashreplace"), status, media_type="text/html")
        if csrf != request.cookies.get(CSRF_COOKIE):
            _set(request, response, CSRF_COOKIE, csrf, None)
        if notice:
            _set(request, response, _NOTICE_COOKIE, "", 0)
        return response


async def _read_form(request: Request) -> QueryParams:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _LARGEST_FORM:
            raise HTTPException(413, "The form is too large.")
    return QueryParams(body)


def _set(request: Request, response: Response, name: str, value: str, age: int | None) -> None:
    # With no path, a browser keeps it to our folder, under whatever prefix it sees that.
    is_secure = request.scope.get("scheme") == "https"
    response.set_cookie(name, value, age, path=None, secure=is_secure, httponly=True)


def _link(page: str, query: dict[str, Any]) -> str:
    return f"./{page}?{urlencode({k: v for k, v in query.items() if v})}".removesuffix("?")


@cache
def _static(name: str) -> bytes:
    return (_HERE / "static" / name).read_bytes()


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (wording.number, wording.counted, wording.duration, wording.relative)
    environment.filters |= {each.__name__: each for each in filters}
    environment.globals["static"] = lambda name: f"./{name}?v={crc32(_static(name)):x}"
    return environment
