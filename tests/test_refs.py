"""`Ref[Model]`: the key travels, and the handler gets the current row."""

import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import date
from uuid import UUID, uuid4

import pytest
from pydantic import ValidationError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Mapped, Session, mapped_column

from messenger import ConfigurationError, InvalidMessage, Message, Ref, handler, provider
from messenger.contrib.sqlalchemy import Transactional
from support.shop import Base, Order, database, on_two

__all__ = ["database"]  # A fixture.


class Slot(Base):
    __tablename__ = "slots"
    van: Mapped[UUID] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)


class Ship(Message):
    order: Ref[Order]


@dataclass(frozen=True)
class Load:
    orders: list[Ref[Order]]


class Tour(Message):
    loads: dict[str, Load]
    slot: Ref[Slot] | None = None


@pytest.fixture
def sessions(database):
    database.sql("INSERT INTO orders VALUES (1, 10), (2, 20)")

    @provider
    def session() -> Iterator[Session]:
        with database.session() as made:
            yield made

    return session


def work(bus):
    return bus.consume(stop_when_empty=True)


def test_only_the_key_travels_and_the_row_is_the_current_one(make_bus, database, sessions):
    @handler(middleware=[Transactional(database.engine)])
    def ship(message: Ship):
        message.order.number += 1

    bus = make_bus(ship, outbox=database.dsn)
    bus.setup()
    with database.session() as session:
        message = Ship(order=session.get(Order, 1))
        message.order.number = 15
        session.commit()
    assert message.model_dump_json() == '{"order":1}'
    assert Ship(order=1) == message != Ship(order=2)
    bus.dispatch(message)
    work(bus)
    assert database.numbers() == [16, 20]


@on_two
def test_refs_are_found_at_any_depth_and_keys_keep_their_types(make_bus, database, sessions):
    seen, van, day = [], uuid4(), date(2030, 1, 2)

    @provider
    async def session() -> AsyncIterator[AsyncSession]:
        async with AsyncSession(database.async_engine()) as made:
            yield made

    @handler
    async def drive(message: Tour):
        seen.append(([o.number for o in message.loads["a"].orders], type(message.slot)))

    bus = make_bus(session, drive)
    with database.session() as blocking:
        blocking.add(slot := Slot(van=van, day=day))
        blocking.commit()
    bus.dispatch(Tour(loads={"a": Load([2, 1])}, slot=slot))
    work(bus)
    assert seen == [([20, 10], Slot)]


def test_a_ref_is_found_behind_a_type_alias(make_bus, sessions):
    type Orders = Ref[Order] | list[Orders]

    class Merge(Message):
        orders: Orders

    @handler
    def merge(message: Merge):
        seen.append(message.orders[0].number)

    seen, bus = [], make_bus(sessions, merge)
    bus.dispatch(Merge(orders=[2, 1]))
    work(bus)
    assert seen == [20]


def test_a_row_that_is_gone_fails_at_once_or_discards(make_bus, sessions):
    told = []

    @handler(
        on_failure=lambda message, error: told.append((message.order.id, type(error).__name__))
    )
    def strict(message: Ship): ...

    @handler(on_missing="discard")
    def lenient(message: Load):
        told.append(message)

    bus = make_bus(sessions, strict, lenient)
    bus.dispatch_many([Ship(order=3), Load([1, 3])])
    summary = work(bus)
    assert (summary.failed, summary.retried, told) == (1, 0, [(3, "ModelNotFound")])
    [failed] = bus.failed.show()
    assert "Order(3) is no longer in the database" in failed.error


def test_a_row_that_is_gone_fails_no_other_message_of_a_list(make_bus, sessions):
    @handler(size=3, wait=30, retry=0)
    def ship(messages: list[Ship]):
        return {n: ValueError("twenty") for n, m in enumerate(messages) if m.order.number == 20}

    bus = make_bus(sessions, ship)
    for key in (3, 1, 2):
        bus.dispatch(Ship(order=key), id=str(key))
    work(bus)
    errors = {failed.id: failed.error.partition(":")[0] for failed in bus.failed.show()}
    assert errors == {"3": "ModelNotFound", "2": "ValueError"}


def test_mistakes_with_a_ref_are_named(make_bus):
    @handler
    def ship(message: Ship): ...

    with pytest.raises(ConfigurationError, match="has no Session"):
        make_bus(ship)
    with pytest.raises(InvalidMessage, match="Flush or save"):
        make_bus().dispatch(Ship(order=Order(number=1)))
    for wrong in (None, "seven", {"id": 1}, Slot()):
        with pytest.raises(ValidationError):
            Ship(order=wrong)
    with pytest.raises(ConfigurationError, match="SQLAlchemy or Django"):

        class Wrong(Message):
            value: Ref[int]


DJANGO = """
import sys
from messenger import Bus, Message, Ref, handler
assert not {"django", "sqlalchemy"} & set(sys.modules)

import django
from django.conf import settings
settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}},
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
)
django.setup()
from django.contrib.auth.models import Group
from django.core.management import call_command
call_command("migrate", verbosity=0)

class Greet(Message):
    group: Ref[Group]

@handler(priority=1)
def blocking(message: Greet):
    print(message.group.name)

@handler(on_missing="discard")
async def concurrent(message: Greet):
    print(message.group.name.upper())

bus = Bus([blocking, concurrent], transports={"q": "in-memory://"}, routing={"*": "q"})
bus.dispatch_many([Greet(group=Group.objects.create(name="old")), Greet(group="7")])
Group.objects.update(name="new")
bus.consume(stop_when_empty=True)
print(*(failed.error for failed in bus.failed.show()))
assert "sqlalchemy" not in sys.modules
"""


def test_a_django_model_needs_no_session_and_no_sqlalchemy(tmp_path):
    (tmp_path / "site_.py").write_text(DJANGO)
    done = subprocess.run(
        [sys.executable, "site_.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        "new",
        "NEW",
        "ModelNotFound: Group(7) is no longer in the database.",
    ], done.stderr
