"""Tools for tests. They need pytest: install the `testing` extra."""

try:
    import pytest
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "messenger.testing needs pytest, which comes with the `testing` extra of messenger-py"
    ) from None

pytest.register_assert_rewrite("messenger.testing.conformance")

from messenger.testing.conformance import TransportConformance  # noqa: E402

__all__ = ["TransportConformance"]
