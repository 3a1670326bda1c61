"""The dashboard: an ASGI app to mount, which `messenger dashboard` also serves."""

from messenger.errors import ConfigurationError

try:
    from messenger.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"The dashboard needs {error.name}. Install messenger-py with its `dashboard` extra."
    ) from None

__all__ = ["Dashboard"]
