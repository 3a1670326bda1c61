"""The pytest plugin. It stands outside `messenger`, so that pytest starts without importing it."""

import sys
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from messenger import Bus
    from messenger.testing import Fake


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("messenger_bus", "The import path of the bus that the fake_bus fixture fakes.")


@pytest.fixture
def messenger_bus(pytestconfig: pytest.Config) -> "Bus":
    """The application's own bus, which the `messenger_bus` setting names. Or override this."""
    from messenger import Bus

    path = pytestconfig.getini("messenger_bus")
    bus = resolve_name(path) if path else None
    if not isinstance(bus, Bus):
        problem = f"{path} is not a Bus" if path else "Which bus is to be faked is not set"
        pytest.fail(
            f'{problem}. Put messenger_bus = "shop.app:bus" in pytest\'s settings, or define a '
            "fixture called messenger_bus that returns it.",
            pytrace=False,
        )
    return bus


@pytest.fixture
def fake_bus(messenger_bus: "Bus") -> Iterator["Fake"]:
    """`bus.fake()` for the length of the test."""
    with messenger_bus.fake() as fake:
        yield fake


@pytest.fixture(autouse=True)
def _restore_messenger_fakes() -> Iterator[None]:
    """The fakes of fixtures with a wider scope are set up before this, and so are left alone."""
    earlier = _active_fakes()
    yield
    for fake in reversed(_active_fakes()):
        if fake not in earlier:
            fake.restore()


def _active_fakes() -> "list[Fake]":
    module = sys.modules.get("messenger.testing.fake")
    return list(module.active) if module else []
