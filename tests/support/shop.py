"""An application with a database of its own, for the tests of transactions."""

import os
import signal
import sys
from contextlib import contextmanager
from itertools import count

import pytest
from sqlalchemy import create_engine, func, make_url, select, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.pool import NullPool

from messenger import Bus
from support.backends import run_sql
from support.jobs import Job

_DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}

everywhere = pytest.mark.parametrize("database", ["sqlite", "postgres", "mysql"], indirect=True)
on_two = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)
on_postgres = pytest.mark.parametrize("database", ["postgres"], indirect=True)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int]


def engine_for(dsn):
    url = make_url(dsn)
    return create_engine(url.set(drivername=_DRIVERS[url.drivername]))


class Database:
    def __init__(self, dsn):
        self.dsn = dsn
        self.engine = engine_for(dsn)
        Base.metadata.create_all(self.engine)

    def async_engine(self):
        url = self.engine.url
        url = url.set(drivername="sqlite+aiosqlite") if url.drivername == "sqlite" else url
        return create_async_engine(url, poolclass=NullPool)

    def session(self):
        return Session(self.engine)

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None

    def count(self, table="messenger_outbox"):
        with self.engine.connect() as connection:
            return connection.scalar(select(func.count()).select_from(text(table)))

    def numbers(self):
        return sorted(number for (number,) in self.sql("SELECT number FROM orders"))


@contextmanager
def own_database(kind, find_server, name, folder):
    """In a file, a schema or a database that is this test's alone."""
    if kind == "sqlite":
        dsn, drop = f"sqlite:///{folder}/{name}.db", None
    elif kind == "postgres":
        run_sql(url := find_server(kind), f"CREATE SCHEMA {name}")
        dsn, drop = f"{url}?options=-csearch_path%3D{name}", f"DROP SCHEMA {name} CASCADE"
    else:
        run_sql(url := find_server(kind), f"CREATE DATABASE {name}")
        dsn, drop = f"{url.rpartition('/')[0]}/{name}", f"DROP DATABASE {name}"
    database = Database(dsn)
    try:
        yield database
    finally:
        database.engine.dispose()
        if drop:
            run_sql(url, drop)


@pytest.fixture
def database(request, server_url, app_name, tmp_path):
    with own_database(getattr(request, "param", "sqlite"), server_url, app_name, tmp_path) as made:
        yield made


def produce(first, lines):
    """Place orders, and die by SIGKILL once this many lines of Python have run."""
    bus = Bus.from_yaml()
    engine = engine_for(bus.application.settings.outbox.get_secret_value())
    run = count()

    def trace(*_):
        if next(run) == lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    for number in count(first):
        with Session(engine) as session, session.begin():
            session.add(Order(number=number))
            session.flush()
            bus.dispatch(Job(number=number), transaction=session)
        sys.settrace(trace)


def relay(moment):
    """Relay, and die by SIGKILL just before or just after the first such step."""
    bus = Bus.from_yaml()
    when, step = moment.split("_")
    real = getattr(bus.application.outbox, step)

    def dying(*arguments):
        if when == "after":
            real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(bus.application.outbox, step, dying)
    bus.relay()
