"""Each module here is a section: a one-line docstring, and a `run(bench)` that yields tables."""

import pkgutil
from importlib import import_module
from types import ModuleType

_FIRST = ("peers", "sql", "latency", "scale", "delays")


def discover() -> dict[str, ModuleType]:
    names = dict.fromkeys([*_FIRST, *(module.name for module in pkgutil.iter_modules(__path__))])
    return {name: import_module(f"{__name__}.{name}") for name in names}
