"""Tools for tests. Only the conformance suites need pytest, from the `testing` extra."""

from importlib import import_module
from typing import TYPE_CHECKING

from messenger.testing.drain import MessagesParked
from messenger.testing.fake import Fake

__all__ = ["Fake", "MessagesParked"]

_SUITES = {"TransportConformance": "conformance", "StoreConformance": "store_conformance"}

if TYPE_CHECKING:
    from messenger.testing.conformance import TransportConformance as TransportConformance
    from messenger.testing.store_conformance import StoreConformance as StoreConformance
else:

    def __getattr__(name):
        if name not in _SUITES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            import pytest
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                f"{name} needs pytest, which comes with the `testing` extra of messenger-py"
            ) from None
        pytest.register_assert_rewrite(module := f"{__name__}.{_SUITES[name]}")
        globals()[name] = suite = getattr(import_module(module), name)
        return suite
