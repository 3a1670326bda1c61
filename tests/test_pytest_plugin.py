"""The pytest plugin, in a user's own project."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PYPROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
[PLUGIN] = PYPROJECT["project"]["entry-points"]["pytest11"].values()

SHOP = """
from messenger import Bus, Message, handler

class Ship(Message):
    order: int

shipped = []

@handler
def ship(message: Ship):
    shipped.append(message.order)

bus = Bus([ship], name="shop", transports={"jobs": "sqlite:///real.db"}, routing={Ship: "jobs"})
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(tests, settings=""):
        (tmp_path / "shop.py").write_text(SHOP)
        (tmp_path / "test_shop.py").write_text(tests)
        (tmp_path / "pytest.ini").write_text(f"[pytest]\n{settings}")
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "--strict-config", "-p", PLUGIN],
            cwd=tmp_path,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
            timeout=100,
        ).stdout

    return run


def test_each_test_gets_a_fresh_fake_and_a_forgotten_one_is_restored(run_pytest, tmp_path):
    tests = """
import pytest
from messenger import clock
from shop import Ship, bus, shipped

def test_fixture(fake_bus):
    bus.dispatch(Ship(order=1), delay=3600)
    fake_bus.drain()
    bus.dispatch(Ship(order=2))
    assert shipped == [1]

def test_fresh(fake_bus):
    assert fake_bus.drain().handled == 0

def test_forgets_and_fails():
    fake = bus.fake()
    fake.advance(60)
    bus.dispatch(Ship(order=3))
    fake.assert_dispatched(Ship(order=4))

class TestWiderScope:
    @pytest.fixture(scope="class")
    def fake(self):
        with bus.fake() as fake:
            yield fake

    def test_dispatches(self, fake):
        bus.dispatch(Ship(order=5))

    def test_is_still_faked(self, fake):
        assert fake.drain().handled == 1

def test_is_real_again():
    assert (clock.skipped(), bus.stats()["jobs"].ready) == (0, 0)
"""
    output = run_pytest(tests, "messenger_bus = shop:bus")
    assert "1 failed, 5 passed" in output, output
    assert "Ship(order=3)  [transport='jobs', queue='shop.jobs']" in output
    assert "testing/fake.py" not in output


def test_it_imports_no_driver_and_says_what_it_needs(run_pytest):
    tests = """
import sys

def test_imports():
    assert not {"aio_pika", "redis", "sqlalchemy"} & sys.modules.keys()

def test_unset(fake_bus): ...
"""
    output = run_pytest(tests)
    assert "1 passed, 1 error" in output, output
    assert 'Put messenger_bus = "shop.app:bus"' in output


def test_only_the_conformance_suites_need_pytest():
    program = """
import sys
sys.modules["pytest"] = None
import messenger
assert "messenger.testing" not in sys.modules
messenger.Bus().fake().assert_nothing_dispatched()
from messenger.testing import TransportConformance
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.endswith(
        "needs pytest, which comes with the `testing` extra of messenger-py\n"
    )
