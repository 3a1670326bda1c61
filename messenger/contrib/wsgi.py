"""`deferred://` for Flask, Django and any other WSGI application."""

import threading
from collections.abc import Iterable, Iterator
from typing import Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from messenger.loops import run_blocking
from messenger.response import AfterResponse


class DeferredMiddleware:
    """Handles a request's deferred messages when the server closes its response."""

    def __init__(self, app: WSGIApplication) -> None:
        self.app = app

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        after = AfterResponse()
        try:
            with after.collecting():
                body = self.app(environ, start_response)
        except BaseException:
            if after.close():  # The server has yet to send its error page, and will not tell us.
                threading.Thread(target=_run, args=[after], daemon=False).start()
            raise
        is_a_file = type(body) is environ.get("wsgi.file_wrapper")
        if (is_a_file or isinstance(body, list)) and not after.close():
            return body  # It can dispatch no more, and a server has quicker ways to send these.
        return _Body(body, after)


class _Body:
    def __init__(self, body: Iterable[bytes], after: AfterResponse) -> None:
        self._body = body
        self._chunks: Iterator[bytes] | None = None
        self._after = after

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        with self._after.collecting():
            if self._chunks is None:
                self._chunks = iter(self._body)
            return next(self._chunks)

    def close(self) -> None:
        try:
            if hasattr(self._body, "close"):
                with self._after.collecting():
                    self._body.close()
        finally:
            if self._after.close():
                _run(self._after)


def _run(after: AfterResponse) -> None:
    run_blocking(after.run())
