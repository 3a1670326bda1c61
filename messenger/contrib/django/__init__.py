"""The Django app. Add it to `INSTALLED_APPS`, set `MESSENGER`, and import `bus` from here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from messenger.contrib.django.project import bus
    from messenger.contrib.django.transactions import Transactional

__all__ = ["Transactional", "bus"]

_MODULES = {"bus": "project", "Transactional": "transactions"}


def __getattr__(name: str) -> Any:
    # Django imports this package before its apps are known, and the bus needs them.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
