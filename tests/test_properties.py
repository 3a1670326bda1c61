"""Seeded properties of what reads outside text: the codec, DSNs, durations and sizes."""

import json
from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from messenger import Bus, ConfigurationError, Message
from messenger.codec import codec_for, decode_message
from messenger.dsn import Dsn
from messenger.errors import UndecodableMessage
from messenger.units import LONGEST, format_duration, parse_duration, parse_size

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
HOSTS = st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9.-]{0,20}", fullmatch=True)


def pieced(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=10).map("".join)


class Note(Message):
    content: object


@given(JSON)
def test_a_body_is_the_json_that_any_other_program_would_read(content):
    body = codec_for(Note).dump(Note(content=content))
    assert json.loads(body) == {"content": content}
    assert decode_message(Note, body) == Note(content=content)


@given(JSON, JSON, st.booleans(), st.sampled_from([None, 2]))
def test_another_programs_layout_and_extra_fields_change_nothing(content, extra, escaped, indent):
    text = json.dumps({"extra": extra, "content": content}, ensure_ascii=escaped, indent=indent)
    assert decode_message(Note, text.encode()) == Note(content=content)


@given(JSON, st.data())
def test_a_body_cut_short_is_never_read_as_a_message(content, data):
    body = codec_for(Note).dump(Note(content=content))
    with pytest.raises(UndecodableMessage):
        decode_message(Note, body[: data.draw(st.integers(0, len(body) - 1))])


@given(st.text(), st.text(), HOSTS, st.none() | st.integers(1, 65535), st.text(min_size=1))
def test_a_dsn_gives_back_the_parts_that_it_was_made_of(user, password, host, port, option):
    address = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    dsn = Dsn.parse(f" redis://{login}@{address}/0?a[b]={quote(option, safe='')}\r\n")
    assert (dsn.user, dsn.password, dsn.host, dsn.port) == (user, password, host, port)
    assert (dsn.path, dsn.query) == ("/0", {"a": {"b": option}})
    assert Dsn.parse(str(dsn)).host == host


@given(pieced(*"/?#@[]:,%= ", "12"), pieced(*"/?#@[]:,%= "))
def test_a_password_left_unencoded_never_shows(before, after):
    try:
        dsn = Dsn.parse(f"amqp://user:{before}hunter2{after}@host/v")
        shown = f"{dsn} {dsn!r}"
    except ConfigurationError as error:
        shown = str(error)
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("key", "dsn"),
    [
        *(("transports", f"{scheme}://{{}}/") for scheme in ("amqp", "amqps", "redis", "rediss")),
        ("transports", "postgres://{}/shop/"),
        ("transports", "mysql://{}/shop/"),
        ("store", "redis://{}/0/"),
        ("store", "postgresql://{}/shop/"),
        ("outbox", "postgresql+asyncpg://{}/shop/"),
        ("outbox", "mysql+pymysql://{}/shop/?charset=utf8mb4"),
        ("mailer", "smtp://{}/"),
    ],
)
def test_every_key_that_takes_a_dsn_takes_ipv6_an_encoded_password_and_a_last_slash(key, dsn):
    dsn = dsn.format("user:hunter2%40%2F%23@[::1]:1234")
    bus = Bus(name="shop", **{key: {"async": dsn} if key == "transports" else dsn})
    assert "hunter2" not in f"{bus!r} {bus.application.settings!r} {bus.application.dsns!r}"


@given(st.floats(0.001, 1e8))
def test_a_duration_as_we_print_it_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@given(pieced("1", "0", ".", "-", " ", "e", "ms", "s", "m", "h", "d", "9" * 20))
@example("1s" + " " * 100 + "1h")
def test_text_is_a_duration_within_bounds_or_is_refused(text):
    with suppress(ValueError):
        seconds = parse_duration(text)
        assert 0 <= seconds <= LONGEST
        assert seconds == parse_duration("".join(text.split()))


@given(st.integers(0, 10**6), st.sampled_from("kmg"), st.sampled_from(["", "b", "iB"]))
def test_a_size_counts_in_1024s_however_it_is_spelled(number, prefix, suffix):
    size = number * {"k": 2**10, "m": 2**20, "g": 2**30}[prefix]
    assert parse_size(f"{number}{prefix}{suffix}") == size
    assert parse_size(f" {number} {prefix.upper()}{suffix}") == size
