"""Finding what the settings name by dotted path."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from traceback import extract_tb
from types import ModuleType
from typing import Any

from messenger.errors import ConfigurationError, MessengerError, describe, suggest


def find_module(name: str) -> ModuleType | None:
    """None if there is no such module. One that exists and fails to import is an error."""
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        frames = [f for f in extract_tb(error.__traceback__)[1:] if "importlib" not in f.filename]
        if isinstance(error, MessengerError):  # The line to mend is the user's, not ours.
            frames = [frame for frame in frames if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ConfigurationError(f"importing {name} raised {describe(error)}{where}") from error


def load(path: str) -> Any:
    """The module or object at `package.module.name` or `package.module:name`."""
    try:
        return _load(path)
    except ConfigurationError as error:
        if error.__cause__:  # The module is there, and broken.
            raise
        if path.endswith((".yaml", ".yml")):
            raise ConfigurationError(f"to read settings, call Bus.from_yaml({path!r})") from None
        if path.endswith(".py") or "/" in path:
            dotted = path.removesuffix(".py").strip("./").replace("/", ".")
            raise ConfigurationError(f"write an import path, not a file's: {dotted}") from None
        raise


def _load(path: str) -> Any:
    first, *rest = path.replace(":", ".").split(".")
    found: Any = find_module(first)
    if found is None:
        raise ConfigurationError(
            f"there is no module {first!r}. Modules are looked up in the project root "
            "and among the installed packages"
        )
    reached = first
    for part in rest:
        child = find_module(f"{reached}.{part}") if hasattr(found, "__path__") else None
        if child is None and not hasattr(found, part):
            names = [name for name in dir(found) if not name.startswith("_")]
            names += [info.name for info in pkgutil.iter_modules(getattr(found, "__path__", []))]
            raise ConfigurationError(f"{reached} has no {part!r}. {suggest(part, set(names))}")
        found, reached = child or getattr(found, part), f"{reached}.{part}"
    return found


def walk(module: ModuleType) -> Iterator[ModuleType]:
    """The module and, if it is a package, all below it but its tests and its entry point."""
    yield module
    for info in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if info.name in ("__main__", "conftest", "tests") or info.name.startswith("test_"):
            continue
        if child := find_module(f"{module.__name__}.{info.name}"):
            yield from walk(child)
