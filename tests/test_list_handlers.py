"""Handlers that take `list[M]`."""

import pytest

from messenger import ConfigurationError, Context, Discard, Message, Unrecoverable, handler


class Row(Message):
    number: int


@pytest.mark.parametrize("concurrency", [1, 10])
def test_lists_fill_up_whatever_the_concurrency(make_bus, any_dsn, concurrency):
    lists = []

    @handler(size=50, wait=30)
    def save(rows: list[Row]):
        lists.append([row.number for row in rows])

    bus = make_bus(save, dsn=any_dsn)
    bus.dispatch_many(Row(number=n) for n in range(230))
    assert bus.consume(limit=230, concurrency=concurrency, time_limit=20).handled == 230
    assert sorted(lists) == [list(range(n, min(n + 50, 230))) for n in range(0, 230, 50)]


def test_a_short_list_goes_when_its_wait_is_over(make_bus):
    sizes = []

    @handler(size=50, wait=0.05)
    async def save(rows: list[Row]):
        sizes.append(len(rows))

    bus = make_bus(save)
    bus.dispatch_many(Row(number=n) for n in range(3))
    assert bus.consume(stop_when_empty=True, time_limit=20).reason == "nothing left to do"
    assert sum(sizes) == 3


def test_some_fail_alone_and_only_they_are_retried(make_bus):
    seen = []

    @handler(size=5, wait=0.2)
    def save(rows: list[Row]):
        errors = {2: Unrecoverable("bad"), 3: Discard()} | ({} if seen else {1: ValueError()})
        seen.extend(row.number for row in rows)
        return {i: errors[row.number] for i, row in enumerate(rows) if row.number in errors}

    bus = make_bus(save)
    bus.dispatch_many(Row(number=n) for n in range(5))
    summary = bus.consume(stop_when_empty=True)
    assert (summary.handled, summary.retried, summary.failed, summary.discarded) == (3, 1, 1, 1)
    assert seen == [0, 1, 2, 3, 4, 1]
    assert [parked.body for parked in bus.failed.show()] == [b'{"number":2}']


@pytest.mark.parametrize("mistake", [ValueError("all of them"), [0], {7: ValueError()}])
def test_an_error_or_a_wrong_answer_fails_the_whole_list(make_bus, mistake):
    @handler(size=3, retry=0)
    def save(rows: list[Row]):
        if isinstance(mistake, Exception):
            raise mistake
        return mistake

    bus = make_bus(save)
    bus.dispatch_many(Row(number=n) for n in range(3))
    assert bus.consume(stop_when_empty=True).failed == 3


def test_inline_it_gets_a_list_of_one(make_bus):
    @handler
    def save(rows: list[Row]):
        return {0: KeyError(rows)}

    with pytest.raises(KeyError, match=r"\[Row\(number=1\)\]"):
        make_bus(save).handle(Row(number=1))


def test_what_makes_no_sense_for_a_list_stops_start_up(make_bus):
    def with_context(rows: list[Row], context: Context): ...
    def one(row: Row): ...

    with pytest.raises(ConfigurationError, match="a Context is about one"):
        make_bus(handler(with_context))
    with pytest.raises(ConfigurationError, match="has to take a list"):
        make_bus(handler(size=5)(one))
