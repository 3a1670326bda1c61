"""The dashboard over HTTP: what it shows and does, and for whom."""

import html
import re
import socket
import time
from urllib.parse import urljoin

import httpx2
import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session

from messenger import Batch
from messenger.dashboard import Dashboard, access
from messenger.errors import ConfigurationError
from messenger.operations.statistics import Activity, Durations, Statistics
from messenger_transports.memory import MemoryCursor
from support import jobs
from support.browser import served
from support.dashboard import TOKEN, Visitor, text_of
from support.jobs import Job
from support.parking import failure, park
from support.servers import free_ports
from support.waiting import wait_until

PAGES = ("", "workers", "failed", "batches", "schedules")


@pytest.fixture
def bus(make_bus, sqlite_dsn):
    schedule = [{"message": "job", "name": "nightly", "cron": "30 2 * * *"}]
    return make_bus(jobs, dsn=sqlite_dsn, store=sqlite_dsn, schedule=schedule)


def test_each_queue_shows_its_own_counts(make_bus, sqlite_dsn):
    bus = make_bus(dsn=sqlite_dsn, options={"queues": ["high", "low"]})
    bus.dispatch_many([Job()] * 1200)
    bus.dispatch_many([Job()] * 2, queue="low", delay=60)
    park(bus, map(failure, range(3)))
    text = text_of(Visitor(bus).open())
    assert re.search(r"high \D+ 1,200 0 0 3 [\d.]+ m?s .* low \D+ 0 2 0 0 \N{EN DASH}", text)


def test_the_outbox_shows_its_backlog(make_bus, sqlite_dsn):
    bus = make_bus(dsn=sqlite_dsn, outbox=sqlite_dsn)
    bus.setup()
    with Session(create_engine(sqlite_dsn, poolclass=NullPool)) as session, session.begin():
        bus.dispatch(Job(), transaction=session)
    assert re.search(r"Outbox \D+ 1 ", text_of(Visitor(bus).open()))


def test_the_charts_show_what_workers_recorded(bus):
    activity = Activity(
        {"handled": 40, "failed": 2}, Durations(4, 6.0, 3.0), Durations(4, 0.2, 0.1)
    )
    Statistics(bus.application.storage).record({"async": activity})
    visitor = Visitor(bus)
    for span in ("15m", "1h", "24h", "nonsense"):
        text = text_of(visitor.open(span=span, transport="async"))
        assert all(part in text for part in ("a minute 40 handled", "1.5 s mean", "50 ms mean"))


def test_pause_resume_and_cancel(bus):
    visitor = Visitor(bus)
    assert "Paused async" in visitor.post("", pause="async").text
    assert 'aria-label="Resume async"' in visitor.open().text
    visitor.post("", resume="async")
    assert 'aria-label="Pause async"' in visitor.open().text
    assert "There is no transport 'nope'" in text_of(visitor.post("", pause="nope"))
    batch = bus.dispatch(Batch([Job(), Job()], name="imports"))
    assert f"imports {batch.id} Running 0% 2 2 0" in text_of(visitor.open("batches"))
    assert "Cancelled imports" in visitor.post("batches", cancel=batch.id).text
    assert bus.find_batch(batch.id).cancelled
    assert "There is no batch" in visitor.post("batches", cancel="gone").text
    assert "nightly job 30 2 * * * (UTC)" in text_of(visitor.open("schedules"))


def test_failed_messages_are_paged_searched_retried_and_removed(bus):
    park(bus, (failure(n, error=f"Oops: {'even' if n % 2 == 0 else 'odd'}") for n in range(120)))
    visitor = Visitor(bus)
    first = visitor.open("failed", search="odd")
    second = visitor.open(html.unescape(re.search('rel="next" href="(.*?)"', first.text)[1]))
    listed = re.findall(r'<code class="dim">id-(\d+)', first.text + second.text)
    assert list(map(int, listed)) == list(range(119, 0, -2))
    assert '{ "number": 117 } Traceback' in visitor.message(search="id-117")
    refs = visitor.refs()
    assert "Retried 3 messages" in visitor.post("failed", retry="", ref=refs[:3]).text
    assert "Removed 1 message." in visitor.post("failed", remove=refs[3], ref=refs).text
    assert "1 could not be found" in visitor.post("failed", retry=refs[0]).text
    assert "Select some" in visitor.post("failed", remove="").text
    assert (bus.stats()["async"].ready, bus.stats()["async"].failed) == (3, 116)
    assert visitor.open("message", ref=refs[0]).status_code == 404


def test_a_queue_that_is_read_in_order_is_read_only_on_request(make_bus, monkeypatch):
    bus = make_bus()
    park(bus, map(failure, range(2000)))
    original, read = MemoryCursor.read, []

    async def counting(cursor, limit):
        read.extend(batch := await original(cursor, limit))
        return batch

    monkeypatch.setattr(MemoryCursor, "read", counting)
    visitor = Visitor(bus)
    pages = {page: visitor.open(page) for page in PAGES}
    assert ".dlq async 2,000 Read" in text_of(pages["failed"])
    assert read == []
    source = f"async/{bus.application.links['async'].queues[0]}"
    assert "data-live" not in visitor.open("failed", source=source).text
    refs = visitor.refs(source=source)
    assert "Retried 50" in visitor.post("failed", retry="", ref=refs, source=source).text
    assert len(read) < 300


def test_without_a_store_queues_and_failures_still_show(make_bus, amqp_url):
    bus = make_bus(dsn=amqp_url)
    bus.dispatch(Job())
    park(bus, map(failure, range(2)))
    assert not bus.application.storage.is_set
    visitor = Visitor(bus)
    assert [visitor.open(page).status_code for page in PAGES] == [200] * 5
    assert "need a store" in visitor.open("batches").text
    assert re.search(r"Reachable 1 \D+ 2 ", text_of(visitor.open()))
    assert "async 2 Read" in text_of(visitor.open("failed"))
    assert 'name="pause"' not in visitor.open().text


@pytest.mark.parametrize("is_silent", [False, True])
def test_servers_that_are_down_hold_up_nothing_and_show_no_password(
    make_bus, sqlite_dsn, is_silent
):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if is_silent else free_ports(1)[0]
        down = f"redis://:s3cretpw@127.0.0.1:{port}"
        bus = make_bus(transports={"async": sqlite_dsn, "down": down}, store=down)
        park(bus, [failure(1, error="Cannot reach s3cretpw")])
        visitor = Visitor(bus)
        wait_until(lambda: "id-1" in visitor.http.get("failed").text)
        for page in PAGES:
            started = time.monotonic()
            response = visitor.http.get(page)
            assert time.monotonic() - started < 4  # The drivers wait longer than that.
            assert (response.status_code, "s3cretpw" in response.text) == (200, False)
            assert ('class="alert"' in response.text) == (page != "schedules")
        assert re.search(
            r"async sqlite \S+ \S+ Reachable 0 0 0 1 .* No answer", text_of(visitor.http.get(""))
        )


@pytest.mark.parametrize("prefix", ["", "/a b/queues"])
def test_every_link_stays_under_the_prefix_and_nothing_comes_from_outside(bus, prefix):
    park(bus, [failure(1)])
    visitor = Visitor(bus, prefix)
    root = str(visitor.http.base_url)
    assert str(visitor.http.get(root.rstrip("/")).url).rstrip("/") == root.rstrip("/")
    unseen, seen = {root}, set()
    while unseen:
        seen.add(url := unseen.pop())
        response = visitor.open(url)
        assert (url.startswith(root), response.status_code) == (True, 200)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        links = re.findall('(?:href|src|action)="([^#].*?)"', response.text)
        unseen |= {urljoin(url, html.unescape(link)) for link in links} - seen
    assert {urljoin(root, page) for page in PAGES} < seen


def test_what_users_wrote_stays_text(bus):
    markup = '"><script>alert(1)</script>{{ 7 * 7 }}'
    park(bus, [failure(1, {markup: markup}, type=markup, error=markup, id=markup)])
    bus.dispatch(Batch([Job()], name=markup))
    visitor = Visitor(bus)
    for response in (
        visitor.open("failed", search=markup),
        visitor.open("failed", batch=markup),
        visitor.open("message", ref=visitor.refs()[0]),
        visitor.open("batches"),
        visitor.post("", pause=markup),
    ):
        assert "<script>alert" not in response.text
        assert markup in text_of(response)


@pytest.mark.parametrize(
    "page",
    ["failed?after=x", "failed?source=x", "failed?search=" + "x" * 201, "message", "a/b", "app.py"],
)
def test_a_bad_address_gets_a_sentence(bus, page):
    response = Visitor(bus).open(page)
    assert response.status_code in (400, 404)
    assert re.search("first page|no such|at most|no longer", response.text)


def test_it_refuses_to_be_mounted_unguarded(bus):
    for options in ({}, {"token": ""}, {"token": "short"}, {"hosts": ["ops.example.com"]}):
        with pytest.raises(ConfigurationError, match="token"):
            Dashboard(bus, **options)


def test_a_token_is_asked_for_and_its_session_ends(bus, monkeypatch):
    park(bus, [failure(1)])
    visitor = Visitor(bus, token=TOKEN)
    assert [visitor.open(page).status_code for page in PAGES] == [401] * 5
    assert visitor.post("", pause="async").status_code == 401
    assert "not the token" in visitor.post("failed", token="é" + TOKEN).text
    assert visitor.http.get("", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert visitor.post("failed", token=TOKEN).status_code == 200
    assert len(visitor.refs()) == 1
    assert TOKEN not in str(visitor.http.cookies)
    with monkeypatch.context() as later:
        later.setattr(access, "time", lambda: time.time() + 13 * 3600)
        assert visitor.open().status_code == 401
    assert visitor.post("", sign_out="").status_code == 401


async def _is_admin(request):
    return request.headers.get("x-user") == "admin"


@pytest.mark.parametrize("check", [_is_admin, lambda r: r.headers.get("x-user") == "admin" or "no"])
def test_the_host_applications_check_guards_every_request(bus, check):
    http = Visitor(bus, authorize=check).http
    assert {http.get(page).status_code for page in PAGES} == {http.post("").status_code} == {403}
    assert http.get("", headers={"X-User": "admin"}).status_code == 200


def test_a_change_needs_a_post_from_our_own_form_under_our_own_name(bus):
    park(bus, [failure(1)])
    visitor = Visitor(bus, authorize=lambda request: True, hosts=["ops.example.com"])
    [ref] = visitor.refs()
    visitor.open("failed", remove=ref)
    refused = [
        visitor.post("failed", remove=ref, csrf=""),
        visitor.post("failed", remove=ref, csrf="wrong"),
        visitor.post("failed", {"Origin": "http://localhost:81"}, remove=ref),
        visitor.post("failed", {"Origin": "null"}, remove=ref),
        visitor.post("failed", {"Sec-Fetch-Site": "same-site"}, remove=ref),
        visitor.post("failed", {"Host": "other.example.com"}, remove=ref),
        visitor.post("failed", remove=ref, padding="x" * 300_000),
    ]
    assert [response.status_code for response in refused] == [403] * 5 + [400, 413]
    assert visitor.refs() == [ref]
    assert visitor.http.get("", headers={"Host": "OPS.example.com:8443"}).status_code == 200
    assert "Removed 1" in visitor.post("failed", {"Origin": "http://localhost"}, remove=ref).text


def test_the_command_serves_this_machine_alone_unless_it_has_a_token(project, sqlite_dsn):
    project.configure(sqlite_dsn)
    assert "needs a token" in project.error("dashboard", "--host", "0.0.0.0")
    assert "needs a token" in project.error("dashboard", "--allow-host", "ops.example.com")
    with served(project) as url, httpx2.Client(base_url=url, trust_env=False) as http:
        assert (url.startswith("http://127.0.0.1:"), http.get("").status_code) == (True, 200)
        assert http.get("", headers={"Host": "other.example.com"}).status_code == 400
        assert http.get("", headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403
        assert "Cannot listen" in project.error("dashboard", "--port", http.base_url.port)
    (project.root / ".env").write_text(f"MESSENGER_DASHBOARD_TOKEN={TOKEN}\n")
    with served(project) as url:
        assert httpx2.get(url, trust_env=False).status_code == 401
