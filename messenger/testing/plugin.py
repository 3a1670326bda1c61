"""The pytest plugin."""

from collections.abc import Iterator
from pkgutil import resolve_name

import pytest

from messenger.bus import Bus
from messenger.testing.fake import Fake, active


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("messenger_bus", "The import path of the bus that the fake_bus fixture fakes.")


@pytest.fixture
def messenger_bus(pytestconfig: pytest.Config) -> Bus:
    """The application's own bus, which the `messenger_bus` setting names. Or override this."""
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
def fake_bus(messenger_bus: Bus) -> Iterator[Fake]:
    """`bus.fake()` for the length of the test."""
    with messenger_bus.fake() as fake:
        yield fake


@pytest.fixture(autouse=True)
def _restore_messenger_fakes() -> Iterator[None]:
    """The fakes of fixtures with a wider scope are set up before this, and so are left alone."""
    earlier = list(active)
    yield
    for fake in reversed(list(active)):
        if fake not in earlier:
            fake.restore()
