"""Where a project keeps its code, read from its files. None of that code is imported."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from messenger.bus import framework_bus
from messenger.errors import ConfigurationError, MessengerError
from messenger.settings.document import read
from messenger.settings.loader import find_file

_FOLDERS = {
    "message": ("messages",),
    "handler": ("handlers",),
    "listener": ("listeners", "handlers"),
    "middleware": ("middleware",),
}


@dataclass(frozen=True)
class Layout:
    root: Path
    file: Path | None
    settings: dict[str, Any]

    @classmethod
    def find(cls, config: Path | None) -> Self:
        """The file is read as it is written, so the variables in it need not be set."""
        if config is None and (find := framework_bus.get()):
            given, origin = find().application.settings, find().application.origin
            return cls(origin.root, origin.file, dict(given))
        try:
            file = find_file(config)
        except ConfigurationError:
            return cls(Path.cwd(), None, {})
        settings = _mapping(read(file).plain())
        wrapped = _mapping(_mapping(settings.get("framework")).get("messenger"))
        folder = _absolute(file).parent
        return cls(folder.parent if folder.name == "config" else folder, file, settings | wrapped)

    def names(self, key: str) -> list[str]:
        """The items, or the keys, under one of the settings."""
        value = self.settings.get(key)
        items = value if isinstance(value, dict | list) else [value]
        return [item for item in items if isinstance(item, str)]

    def scans(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self.names("handlers"))

    def folder_for(self, kind: str, into: Path | None) -> Path:
        """A package named after the kind, else the one that holds the handlers."""
        if into is not None:
            dotted = self._path_of(str(into))
            return dotted if dotted and dotted.is_dir() and not into.exists() else _absolute(into)
        homes = list(self._homes())
        for name in _FOLDERS[kind]:
            for home in homes:
                for folder in (home / name, home.with_name(name)):
                    if self.root in folder.parents and (folder / "__init__.py").is_file():
                        return folder
        if not homes:
            return self.root
        holds_only_handlers = homes[0].name in _FOLDERS["listener"] and homes[0] != self.root
        if holds_only_handlers and kind in ("message", "middleware"):
            return homes[0].parent
        return homes[0]

    def module_of(self, file: Path) -> str:
        if self.root not in file.parents:
            raise MessengerError(f"{file.parent} is outside the project, which is {self.root}.")
        parts = file.relative_to(self.root).with_suffix("").parts
        if parts[0] == "src" and not self.scans(".".join(parts)):
            parts = parts if (self.root / "src" / "__init__.py").exists() else parts[1:]
        return ".".join(parts).removesuffix(".__init__")

    def find_class(self, name: str, near: Path) -> tuple[str, ast.ClassDef] | None:
        """The module and the definition of the project's class of this name."""
        for file in self._sources(near):
            with suppress(OSError, SyntaxError, ValueError):
                if re.search(rb"(?m)^class +%b\b" % name.encode(), source := file.read_bytes()):
                    for node in ast.parse(source).body:
                        if isinstance(node, ast.ClassDef) and node.name == name:
                            return self.module_of(file), node
        return None

    def _sources(self, near: Path) -> Iterator[Path]:
        modules = [*self.names("handlers"), *self.names("messages"), *self.names("routing")]
        packages = (self._path_of(module.partition(".")[0]) for module in modules)
        for folder in dict.fromkeys([near, self.root, *filter(None, packages)]):
            # The root also holds virtual environments and the like.
            for file in sorted(
                folder.glob("*.py") if folder == self.root else folder.rglob("*.py")
            ):
                if "tests" not in file.relative_to(folder).parts and file.name[:5] != "test_":
                    yield file

    def _homes(self) -> Iterator[Path]:
        for name in self.names("handlers"):
            if path := self._path_of(name):
                yield path if path.is_dir() else path.parent

    def _path_of(self, dotted: str) -> Path | None:
        """The package, or the module that is or holds what the name means."""
        parts = dotted.replace(":", ".").split(".")
        if not all(part.isidentifier() for part in parts):
            return None
        for base in (self.root, self.root / "src"):
            if (package := base.joinpath(*parts)).is_dir():
                return package
            for length in range(len(parts), 0, -1):
                if (module := base.joinpath(*parts[:length]).with_suffix(".py")).is_file():
                    return module
        return None


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (as the loader does, it keeps symlinks)


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
