"""`deferred://`, behind real ASGI and WSGI servers."""

import asyncio
import logging
import socket
import threading
from contextlib import contextmanager
from wsgiref.simple_server import make_server

import flask
import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from messenger import Batch, Chain, Context, Message, RoutingError, Status, handler
from messenger.contrib import asgi, wsgi
from support.waiting import wait_until


class Note(Message):
    text: str


@contextmanager
def serving_asgi(view, stream):
    app = FastAPI()
    app.add_middleware(asgi.DeferredMiddleware)
    app.get("/")(lambda: view())
    app.get("/stream")(lambda: StreamingResponse(stream()))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving_wsgi(view, stream):
    app = flask.Flask(__name__)
    app.config["PROPAGATE_EXCEPTIONS"] = True
    app.wsgi_app = wsgi.DeferredMiddleware(app.wsgi_app)
    app.add_url_rule("/", "view", lambda: flask.jsonify(view()))
    length = {"Content-Length": "2"}  # This server speaks HTTP/1.0, and has no chunks.
    app.add_url_rule("/stream", "stream", lambda: flask.Response(stream(), headers=length))
    with make_server("127.0.0.1", 0, app) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
            thread.join()


class Site:
    """Its handler waits until the client has the whole response."""

    def __init__(self, serving):
        self.seen = []
        self._serving = serving
        self._answered = threading.Event()

    @handler
    def note(self, message: Note):
        assert self._answered.wait(20), "it ran before the response was sent"
        self.seen.append(message.text)

    def get(self, view=None, stream=None):
        """The server has stopped by the time this returns."""
        with self._serving(view, stream) as port:
            try:
                url = f"http://127.0.0.1:{port}/{'stream' if stream else ''}"
                return httpx2.get(url, timeout=30, trust_env=False)
            finally:
                self._answered.set()


@pytest.fixture(params=[serving_asgi, serving_wsgi], ids=["asgi", "wsgi"])
def site(request):
    return Site(request.param)


@pytest.fixture
def deferring(make_bus):
    def make(*handlers, others=(), **settings):
        transports = {"later": "deferred://", **dict.fromkeys(others, "in-memory://")}
        return make_bus(*handlers, transports=transports, routing={"*": "later"}, **settings)

    return make


def test_messages_are_handled_in_order_after_the_response(site, deferring):
    bus = deferring(site)
    response = site.get(lambda: [bus.dispatch(Note(text=text)).status for text in "abc"])
    assert response.json() == ["deferred"] * 3
    assert site.seen == ["a", "b", "c"]


def test_a_streaming_response_is_sent_to_its_end_first(site, deferring):
    bus = deferring(site)

    def stream():
        for text in "ab":
            bus.dispatch(Note(text=text))
            yield text

    assert site.get(stream=stream).text == "ab"
    assert site.seen == ["a", "b"]


def test_an_error_page_is_sent_first_and_the_message_still_runs(site, deferring):
    bus = deferring(site)

    def view():
        bus.dispatch(Note(text="a"))
        raise ValueError("broken view")

    assert site.get(view).status_code == 500
    assert wait_until(lambda: site.seen) == ["a"]


def test_a_stream_that_breaks_off_still_has_its_message_handled(site, deferring):
    seen = []

    @handler
    def note(message: Note):
        seen.append(message.text)

    bus = deferring(note)

    def stream():
        bus.dispatch(Note(text="a"))
        yield "a"
        raise ValueError("broken stream")

    with pytest.raises(httpx2.RemoteProtocolError):
        site.get(stream=stream)
    assert wait_until(lambda: seen) == ["a"]


def test_chains_batches_and_unique_keys_wait_for_the_response_too(site, deferring):
    bus = deferring(site)

    def view():
        bus.dispatch(Chain([Note(text="a"), Note(text="b")]))
        bus.dispatch(Batch([Note(text="c"), Note(text="d")], then=Note(text="e")))
        bus.dispatch_many([Note(text="f")])
        return [bus.dispatch(Note(text=text), unique="key").status for text in "gh"]

    assert site.get(view).json() == ["deferred", "duplicate"]
    assert "".join(site.seen) == "abcdefg"
    assert bus.dispatch(Note(text="i"), unique="key").status is Status.HANDLED


@pytest.mark.parametrize("failure_transport", ["failed", None])
def test_a_failure_is_logged_and_parked_and_its_replay_reaches_only_that_handler(
    site, deferring, caplog, failure_transport
):
    tries = []

    @handler
    def flaky(message: Note, context: Context):
        tries.append((message.text, context.id))
        if len(tries) == 1:
            raise ValueError("no luck")

    bus = deferring(site, flaky, others=["async", "failed"], failure_transport=failure_transport)
    ids = site.get(lambda: [bus.dispatch(Note(text=text)).id for text in "ab"]).json()

    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert ids[0] in record.message
    assert "no luck" in record.exc_text
    [parked] = bus.failed.show()
    assert (parked.id, parked.error) == (ids[0], "ValueError: no luck")
    bus.failed.retry(parked.id)
    bus.consume("async", stop_when_empty=True, time_limit=30)
    assert tries == [("a", ids[0]), ("b", ids[1]), ("a", ids[0])]
    assert site.seen == ["a", "b"]
    assert bus.failed.show() == []


def test_with_no_queue_at_all_the_log_says_that_a_failed_message_is_lost(site, deferring, caplog):
    bus = deferring()
    site.get(lambda: bus.dispatch(Note(text="a")).id)
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "It is lost: set `failure_transport`" in record.message


def test_outside_a_request_it_runs_at_once_and_raises(deferring):
    @handler
    def invert(message: Note):
        return 1 / len(message.text)

    bus = deferring(invert)
    assert bus.dispatch(Note(text="ab")).result == 0.5
    with pytest.raises(ZeroDivisionError):
        bus.dispatch(Note(text=""))
    with pytest.raises(RoutingError, match="delay"):
        bus.dispatch(Note(text="a"), delay=1)
    with pytest.raises(RoutingError, match="deferred:// transport, so it has no queue"):
        bus.consume("later")


async def test_a_task_that_outlives_its_request_has_its_message_handled_at_once(deferring):
    @handler
    async def echo(message: Note):
        return message.text

    bus, tasks, has_ended = deferring(echo), [], asyncio.Event()

    async def straggle():
        await has_ended.wait()
        return await bus.adispatch(Note(text="late"))

    async def app(scope, receive, send):
        tasks.append(asyncio.create_task(straggle()))

    await asgi.DeferredMiddleware(app)({"type": "http"}, None, None)
    has_ended.set()
    assert (await tasks[0]).result == "late"
