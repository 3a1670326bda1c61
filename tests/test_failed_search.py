"""Searching and paging through parked messages, and the age of waiting ones."""

import json
import time

import pytest

from messenger.errors import MessengerError
from messenger.loops import call_io
from messenger.transport import Packet, Sieve, dead_letter_queue
from support.jobs import Job
from support.parking import failure, park


@pytest.fixture(params=["sqlite", "redis", "postgres", "mysql"])
def searchable_dsn(request, dsn_of):
    return dsn_of(request.param)


def ids(numbers):
    return [f"id-{number}" for number in numbers]


def every_page(bus, **options):
    pages = [bus.failed.page(**options)]
    while pages[-1].next:
        pages.append(bus.failed.page(after=pages[-1].next, **options))
    return [[message.id for message in page.messages] for page in pages]


def sifted(bus, **sieve):
    """The ids that the server itself lets through."""

    async def read():
        link = bus.application.links["async"]
        cursor = await link.transport.sift(dead_letter_queue(link.queues[0]), Sieve(**sieve))
        return [delivery.id for delivery in await cursor.read(100)]

    return call_io(read())


def test_the_oldest_age_counts_from_when_a_message_became_ready(make_bus, searchable_dsn):
    bus = make_bus(dsn=searchable_dsn)
    bus.dispatch(Job(), delay=3600)
    assert bus.stats()["async"].oldest is None
    before = time.monotonic()
    bus.dispatch(Job())
    time.sleep(0.2)
    bus.dispatch(Job())
    assert 0.19 <= bus.stats()["async"].oldest <= time.monotonic() - before + 0.01


def test_pages_go_newest_first_across_places_and_miss_nothing(make_bus, searchable_dsn):
    transports = {"async": searchable_dsn, "failed": searchable_dsn}
    bus = make_bus(transports=transports, failure_transport="failed")
    park(bus, map(failure, range(0, 45, 3)))
    park(bus, (failure(n) for n in range(45) if n % 3), into="failed")
    pages = every_page(bus, limit=20)
    assert pages == [ids(range(44, 24, -1)), ids(range(24, 4, -1)), ids(range(4, -1, -1))]
    first = bus.failed.page(limit=20)
    park(bus, [failure(99)])
    bus.failed.remove("id-25")
    assert [m.id for m in bus.failed.page(limit=20, after=first.next).messages] == pages[1]


def test_search_takes_any_text_as_text(make_bus, searchable_dsn):
    bus = make_bus(dsn=searchable_dsn)
    body = {"to": "Zoë.Müller@example.com", "note": 'one\nParcel 50% "off" a/b', "order": 1234}
    body["quote"] = "«Quoted»"
    park(
        bus,
        [
            failure(1, body, error="SMTPRefused: it's 100% full"),
            failure(2, json.dumps(body, ensure_ascii=False).encode(), type="shop\\Mail"),
            failure(3, b"\xff\x00 raw Bytes", id="Odd id é"),
            failure(4, {"order": 12345, "to": "北京市"}),
        ],
    )
    expected = {
        "smtprefused": ["id-1"],
        "REFUSED it's 100%": ["id-1"],
        "zoë.müller@example.com": ids([1, 2]),
        "parcel 50% a/b": ids([1, 2]),
        "quoted": ids([1, 2]),
        "1234": ids([1, 2]),
        "shop\\mail": ["id-2"],
        "bytes": ["Odd id é"],
        "odd": ["Odd id é"],
        "北京": ["id-4"],
        "_client.py 12345": ["id-4"],
        "failed_at": [],
        "%_%": [],
        "' OR 1=1 --": [],
        "\x00\ud800": [],
    }
    assert {text: [m.id for m in bus.failed.show(search=text)] for text in expected} == expected
    assert [m.body for m in bus.failed.show("Odd id é")] == [b"\xff\x00 raw Bytes"]


def test_the_server_filters_and_matches_no_part_of_a_word_in_a_body(make_bus, searchable_dsn):
    bus = make_bus(dsn=searchable_dsn)
    park(bus, [failure(1, {"token": "Kq7zzx9"}), failure(2, error="KeyError: 'sku'")])
    assert sifted(bus, ids=["id-2"]) == sifted(bus, words=["keyerr", "sku"]) == ["id-2"]
    assert sifted(bus, words=["kq7zzx9"]) == ["id-1"]
    for part in ("kq7z", "zzx9", "kq7...9", "kq7___9"):
        assert sifted(bus, words=[part]) == []


def test_a_search_that_runs_out_of_patience_reads_on_from_there(make_bus, searchable_dsn):
    bus = make_bus(dsn=searchable_dsn)
    rare = [4499, 500, 499, 498, 0]
    park(bus, (failure(n, error="Rare" if n in rare else "Usual") for n in range(4500)))
    pages = every_page(bus, search="rare", patience=0)
    assert len(pages) > 1
    assert [id for page in pages for id in page] == ids(rare)
    assert [message.id for message in bus.failed.show(search="rare")] == ids(reversed(rare))
    assert sorted(bus.failed.retry(*ids(rare)).replayed) == sorted(ids(rare))
    assert (bus.stats()["async"].ready, bus.stats()["async"].failed) == (5, 4495)


def test_a_ref_names_one_of_the_copies_that_share_an_id(make_bus, any_dsn):
    bus = make_bus(dsn=any_dsn)
    park(bus, [failure(1, id="same\n é"), failure(2, id="same\n é"), failure(3)])
    first, second, third = bus.failed.show()
    assert bus.failed.remove(refs=[]) == bus.failed.remove(search=" ") == []
    assert bus.failed.retry(refs=[]).replayed == []
    assert bus.failed.remove(refs=[second.ref]) == [second.id]
    assert bus.failed.retry(refs=[third.ref]).replayed == ["id-3"]
    assert bus.failed.show() == [first]


def test_a_message_with_no_id_is_found_by_the_one_that_it_is_given(make_bus, searchable_dsn):
    bus = make_bus(dsn=searchable_dsn)
    link = bus.application.links["async"]
    call_io(link.send([Packet("", b"theirs", {}, dead_letter_queue(link.queues[0]))]))
    [parked] = bus.failed.show()
    assert bus.failed.show(parked.id) == bus.failed.show(search=parked.id) == [parked]


def test_rabbitmq_pages_show_each_message_once_though_looking_reorders_them(make_bus, amqp_url):
    bus = make_bus(dsn=amqp_url)
    bus.setup()
    park(bus, map(failure, range(130)))
    assert every_page(bus) == [ids(range(50)), ids(range(50, 100)), ids(range(100, 130))]
    again = every_page(bus, patience=0)
    assert sorted(id for page in again for id in page) == sorted(ids(range(130)))
    assert bus.stats()["async"].failed == 130


def test_search_works_through_a_serializer(make_bus, dsn_of, app_name):
    transport = {"dsn": dsn_of("redis"), "serializer": "symfony", "options": {"stream": app_name}}
    bus = make_bus(transports={"async": transport})
    park(bus, [failure(1), failure(2, error="Rare"), failure(3)])
    assert [place.is_searchable for place in bus.failed.places()] == [True]
    assert every_page(bus, limit=2) == [ids([3, 2]), ids([1])]
    assert bus.failed.remove(search="rare") == ["id-2"]


def test_a_made_up_bookmark_is_refused(make_bus):
    with pytest.raises(MessengerError, match="first page"):
        make_bus().failed.page(after="1; DROP")


def test_the_command_searches(project, sqlite_dsn):
    bus = project.configure(sqlite_dsn)
    park(bus, (failure(n, error="Even" if n % 2 == 0 else "Odd") for n in range(6)))
    found = project.json("failed", "show", "--search", "odd", "--newest", "--max", 2)
    assert [each["id"] for each in found] == ids([5, 3])
