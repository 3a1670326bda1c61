"""Every store against the conformance suite, and what only a real server can show."""

from contextlib import suppress

import psycopg
import pymysql
import pytest

from messenger.testing.store_conformance import StoreConformance
from support.backends import run_sql


@pytest.fixture
def store_dsn(dsn_of, app_name):
    """The DSN of a backend, whose store's table goes when the test ends."""
    with_tables = []

    def dsn(kind):
        found = dsn_of(kind)
        if kind in ("postgres", "mysql"):
            with_tables.append(found)
        return found

    yield dsn
    for found in with_tables:
        run_sql(found, f"DROP TABLE IF EXISTS {app_name}_store")
        with suppress(psycopg.errors.UndefinedTable, pymysql.ProgrammingError):
            forget = "DELETE FROM messenger_schema WHERE table_name = %s"
            run_sql(found, forget, [f"{app_name}_store"])


class TestMemory(StoreConformance):
    is_shared = False

    @pytest.fixture
    def dsn(self):
        return "in-memory://"


class TestShared(StoreConformance):
    @pytest.fixture(params=["redis", "sqlite", "postgres", "mysql"])
    def dsn(self, request, store_dsn):
        return store_dsn(request.param)

    @pytest.fixture
    def store_app_name(self, app_name):
        return app_name
