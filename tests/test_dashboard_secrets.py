"""The dashboard shows no secret: not in a payload, not in an error, and not by way of search."""

import json
import time
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, RootModel, SecretStr

from messenger import Batch, Chain, Message, Unrecoverable, handler
from messenger.dashboard.masking import MASK
from support.dashboard import Visitor, text_of
from support.parking import failure, park

SECRET = "Zq81xxKd04mmVw"


@dataclass
class Card:
    digits: SecretStr | None


class Wallet(BaseModel):
    cards: dict[str, list[Card]]


class Pay(Message, name="pay"):
    order: str = "visible"
    wallet: Wallet | None = None
    phrase: Annotated[SecretStr, Field(alias="magicWords")] = SecretStr("")


class Begin(Message, name="begin"):
    order: str = "visible"


class Key(RootModel[SecretStr]): ...


class Unlock(Message, name="unlock"):
    order: str = "visible"
    opener: Key


@handler
def refuse(message: Pay | Begin | Unlock):
    raise Unrecoverable(f"visible, but {SECRET} and {SECRET[:9]}... were refused")


@pytest.fixture
def bus(make_bus, sqlite_dsn):
    return make_bus(refuse, dsn=sqlite_dsn, store=sqlite_dsn)


def assert_hidden(bus):
    visitor = Visitor(bus)
    shown = visitor.message() + text_of(visitor.open("failed")) + text_of(visitor.open("batches"))
    assert SECRET[:8] not in shown
    assert SECRET[-8:] not in shown
    assert visitor.refs(search=SECRET) == visitor.refs(search=SECRET[:8]) == []
    assert bus.failed.show(search=SECRET)
    return shown


@pytest.mark.parametrize(
    "message",
    [
        Pay(magicWords=SECRET),
        Pay(wallet=Wallet(cards={"own": [Card(SecretStr(SECRET))]})),
        Unlock(opener=Key(SECRET)),
        Chain([Begin(), Begin(), Pay(magicWords=SECRET)]),
        Chain([Begin(), Batch([Chain([Begin(), Pay(magicWords=SECRET)])])]),
        Chain([Begin(), Begin()], catch=Pay(magicWords=SECRET)),
        Batch([Pay(magicWords=SECRET)]),
    ],
)
def test_a_field_of_a_secret_type_is_masked_wherever_it_is(bus, message):
    bus.dispatch(message)
    bus.consume(limit=1, concurrency=1)
    shown = assert_hidden(bus)
    assert '"order": "visible"' in shown
    assert f"visible, but {MASK} and {MASK}... were refused" in shown


@pytest.mark.parametrize(
    ("type", "body"),
    [
        ("unknown", {"user": {"logins": [{"newPassword": SECRET}]}}),
        ("unknown", {"headers": {"X-API-Key": SECRET}, "text": f"Use {SECRET} to sign in."}),
        ("unknown", {"credentials": {"anything": [SECRET]}}),
        ("unknown", {"nested": json.dumps({"again": json.dumps({"db_pass": SECRET})})}),
        ("unknown", {"url": f"https://example.com/?a=1&access_token={SECRET}&b=2"}),
        ("unknown", {"url": f"postgresql://shop:{SECRET}@db/shop"}),
        ("unknown", {"magicWords": SECRET}),
        ("unknown", {"token": SECRET, "huge": "x" * 1_000_000}),
        ("unknown", b'{"password": "%b", broken' % SECRET.encode()),
        ("unknown", b'a:1:{s:8:"password";s:14:"%b";}' % SECRET.encode()),
        ("begin", b"[" * 500 + b'{"token": "%b"}' % SECRET.encode() + b"]" * 500),
        ("begin", b'\xef\xbb\xbf {"pass\\u0077ord": "%b"}' % SECRET.encode()),
        ("pay", [["visible", None, SECRET], {}, {}]),
        ("pay", SECRET.encode()),
    ],
    ids=range(14),
)
def test_a_secret_is_masked_in_a_body_of_any_shape(bus, type, body):
    park(bus, [failure(1, body, type=type)])
    assert_hidden(bus)


@pytest.mark.parametrize(
    "error",
    [
        f"OperationalError: cannot reach mysql://shop:{SECRET}@db/shop now",
        f"HTTPError: 401 for https://example.com/v1?api_key={SECRET} now",
        f"ValueError: {{'user': 'ada', 'password': 'two words {SECRET}'}} now",
        f'ValueError: {{\\"token\\": \\"{SECRET}\\"}} now',
        f"Refused: Authorization: Basic {SECRET} now",
        f"Refused: sent Bearer {SECRET} now",
        f"InvalidToken: Login(secret=b'{SECRET}') now",
    ],
)
def test_what_looks_like_a_secret_is_masked_in_an_error(bus, error):
    park(bus, [failure(1, error=error)])
    shown = assert_hidden(bus)
    assert error.split()[0] in shown


def test_innocent_fields_and_errors_are_left_alone(bus):
    body = {"author": "Ada", "shipping": "post", "passenger": "Bo", "key": "a/b.png", "token": None}
    park(bus, [failure(1, body, type="begin", error="TokenError: expired at 12:30, id=7")])
    shown = Visitor(bus).message()
    assert MASK not in shown
    assert json.dumps(body)[1:-1] in shown


@pytest.mark.parametrize(
    "body",
    [{"text": "word " * 1_000_000}, {"tokens": list(range(500_000))}, b"\xff://" * 500_000],
    ids=range(3),
)
def test_a_huge_payload_is_cut(bus, body):
    park(bus, [failure(1, body, type="begin")])
    visitor, started = Visitor(bus), time.process_time()
    shown = visitor.message()
    assert "of which this is the start" in shown
    assert len(shown) < 40_000
    assert time.process_time() - started < 5
