"""From a YAML file to settings: finding it, unwrapping it, and naming the line of a mistake."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from messenger.errors import ConfigurationError
from messenger.schema import Dialect, validate
from messenger.settings.document import Value, problem_at, read
from messenger.settings.models import Settings
from messenger.settings.variables import expand, read_environment

_USUAL_PLACES = ("config/messenger.yaml", "messenger.yaml", "config/messenger.yml", "messenger.yml")
_FRAMEWORK_KEYS = {
    "rate_limiter": "use the top-level `rate_limits`",
    "lock": "use the top-level `store`",
    "cache": "use the top-level `store`",
    "scheduler": "use the top-level `schedule`",
    "mailer": "use the top-level `mailer`",
}


@dataclass(frozen=True)
class Origin:
    """Where some settings were written."""

    root: Path = field(default_factory=Path.cwd)
    dialect: Dialect = "python"
    file: Path | None = None
    document: Value | None = field(default=None, repr=False)

    @contextmanager
    def at(self, *path: str | int) -> Iterator[None]:
        """Say of a `ConfigurationError` from inside which key, file and line it is about."""
        try:
            yield
        except ConfigurationError as error:
            if error.is_placed:
                raise
            full = error.path or path
            full = self.document.as_written(full) if self.document else full
            problem = f"{'.'.join(map(str, full))}: {error}" if full else str(error)
            if self.file and self.document:
                located = problem_at(self.file, self.document.line_of(full), problem)
            else:
                located = ConfigurationError(problem)
            located.is_placed = True
            raise located from error.__cause__


def find_file(given: str | os.PathLike[str] | None) -> Path:
    if named := given or os.environ.get("MESSENGER_CONFIG"):
        return _file_in(Path(named)) or Path(named)
    if found := _file_in(Path()):
        return found
    # Named but not read: the file chooses what is imported, and a folder above may be anyone's.
    if above := next(filter(None, map(_file_in, Path.cwd().parents)), None):
        raise ConfigurationError(
            f"There are no settings in {Path.cwd()}, but there is {above}. Run this from the "
            "project's root, or name that file with --config or MESSENGER_CONFIG."
        )
    raise ConfigurationError(
        f"There is no config/messenger.yaml or messenger.yaml in {Path.cwd()}. Run `messenger "
        "init` to make one, or name the file with --config or MESSENGER_CONFIG."
    )


def _file_in(folder: Path) -> Path | None:
    return next(filter(os.path.isfile, (folder / place for place in _USUAL_PLACES)), None)


def load_file(file: Path) -> tuple[Settings, Origin]:
    folder = Path(os.path.abspath(file)).parent  # noqa: PTH100 (a mounted file is often a symlink)
    root = folder.parent if folder.name == "config" else folder
    environment = read_environment(root)
    blocks = _blocks(file, read(file), environment)
    is_symfony = any("framework" in block.data for block in blocks)
    document = Value({}, 1)
    for block in blocks:
        document = _merge(document, _unwrapped(file, block))
    origin = Origin(root, "symfony" if is_symfony else "yaml", file, document)
    _expand_variables(document, environment, origin, ())
    with origin.at():
        return validate(Settings, document.plain(), origin.dialect), origin


def _blocks(file: Path, document: Value, environment: Mapping[str, str]) -> list[Value]:
    """The file's own settings, then those of the `when@` block for this environment."""
    # With no environment named, no block applies: guessing "dev" could put a server on in-memory://.
    name = environment.get("MESSENGER_ENV") or environment.get("APP_ENV")
    keys = _keys(file, document)
    own = {key: value for key, value in keys.items() if not key.startswith(("when@", "x-"))}
    chosen = keys.get(f"when@{name}") if name else None
    return [Value(own, 1), *([Value(_keys(file, chosen), chosen.line)] if chosen else [])]


def _unwrapped(file: Path, block: Value) -> Value:
    keys = dict(block.data)
    if (wrapper := keys.pop("framework", None)) is None:
        return block
    inside = dict(_keys(file, wrapper))
    messenger = inside.pop("messenger", Value(None, wrapper.line))
    for key, value in inside.items():
        instead = _FRAMEWORK_KEYS.get(key, "remove it")
        raise problem_at(file, value.line, f"framework.{key} is not Messenger's; {instead}")
    return _merge(Value(keys, block.line), Value(_keys(file, messenger), messenger.line))


def _keys(file: Path, block: Value) -> dict[str, Value]:
    if block.data is not None and not isinstance(block.data, dict):
        raise problem_at(file, block.line, "expected `key: value` lines here")
    return block.data or {}


def _merge(base: Value, override: Value, path: tuple[str, ...] = ()) -> Value:
    """Blocks merge key by key; lists and scalars replace."""
    if len(path) == 2 and path[0] == "transports":
        base, override = _spelled_out(base), _spelled_out(override)
    if override.data is None:
        return base
    if not (isinstance(base.data, dict) and isinstance(override.data, dict)):
        return override
    merged = dict(base.data)
    for key, value in override.data.items():
        merged[key] = _merge(merged[key], value, (*path, key)) if key in merged else value
    return Value(merged, base.line)


def _spelled_out(transport: Value) -> Value:
    is_bare_dsn = isinstance(transport.data, str)
    return Value({"dsn": transport}, transport.line) if is_bare_dsn else transport


def _expand_variables(
    value: Value, environment: Mapping[str, str], origin: Origin, path: tuple[str | int, ...]
) -> None:
    if isinstance(value.data, str):
        with origin.at(*path):
            value.data = expand(value.data, environment)
    elif isinstance(value.data, dict | list):
        children = value.data.items() if isinstance(value.data, dict) else enumerate(value.data)
        for key, child in children:
            _expand_variables(child, environment, origin, (*path, key))
