"""`messenger make`: a typed stub and its test."""

import ast
import builtins
import keyword
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from string import Template
from typing import Annotated, NamedTuple

import typer

from messenger.cli import stubs
from messenger.cli.common import Config
from messenger.cli.layout import Layout
from messenger.errors import MessengerError

app = typer.Typer(help="Write a typed stub and its test. Overwrites nothing.", no_args_is_help=True)

Typed = Annotated[
    str, typer.Argument(metavar="NAME", help="SendReceipt, send_receipt or send-receipt.")
]
Into = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="A folder or a package. Default: beside your handlers."),
]
Takes = Annotated[
    str | None,
    typer.Option(
        "--message",
        "--event",
        metavar="NAME",
        help="The class that it takes, written too if the project lacks it. Default: NAME.",
    ),
]

_USED_BY_STUBS = {
    *("Bus", "Context", "Event", "HandledStamp", "Message"),
    *("answer_ping", "bus", "envelope", "handled", "handler", "logger", "logging"),
}
_EXAMPLES = {"int": "1", "float": "1.0", "str": '"text"', "bool": "True", "bytes": 'b"data"'}
_LONGEST_NAME = 64


class _Name(NamedTuple):
    pascal: str
    snake: str


@app.command()
def message(name: Typed, into: Into = None, config: Config = None) -> None:
    """A message class."""
    layout, named = Layout.find(config), _parse_name(name)
    file = layout.folder_for("message", into) / f"{named.snake}.py"
    module = _module_for(layout, file)
    if found := layout.find_class(named.pascal, file.parent):
        raise MessengerError(f"{found[0]}.{named.pascal} exists already, so nothing was written.")
    wire_name = _wire_name(layout, named)
    values = {"module": module, "cls": named.pascal, "wire_name": wire_name}
    steps = _routing_steps(layout, f"{module}.{named.pascal}", wire_name)
    steps.append(f"Give it a handler:\n  messenger make handler {named.pascal}")
    _make(layout, file, (stubs.MESSAGE, stubs.MESSAGE_TEST), values, steps)


@app.command()
def handler(name: Typed, takes: Takes = None, into: Into = None, config: Config = None) -> None:
    """A handler, and its message if there is none yet."""
    _make_handler("handler", "Message", name, takes, into, Layout.find(config))


@app.command()
def listener(name: Typed, takes: Takes = None, into: Into = None, config: Config = None) -> None:
    """A listener, and its event if there is none yet."""
    _make_handler("listener", "Event", name, takes, into, Layout.find(config))


@app.command()
def middleware(name: Typed, into: Into = None, config: Config = None) -> None:
    """A middleware, for a bus or a handler."""
    layout, named = Layout.find(config), _parse_name(name, "middleware")
    file = layout.folder_for("middleware", into) / f"{named.snake}_middleware.py"
    module = _module_for(layout, file)
    values = {"module": module, "function": named.snake}
    steps = [_add_step(layout, "middleware", f"- {module}.{named.snake}")]
    _make(layout, file, (stubs.MIDDLEWARE, stubs.MIDDLEWARE_TEST), values, steps)


def _make_handler(
    kind: str, base: str, name: str, takes: str | None, into: Path | None, layout: Layout
) -> None:
    named = _parse_name(name, kind)
    taken = _parse_name(takes) if takes else named
    file = layout.folder_for(kind, into) / f"{named.snake}_{kind}.py"
    module, cls, wire_name = _module_for(layout, file), taken.pascal, _wire_name(layout, taken)
    steps = [] if layout.scans(module) else [_add_step(layout, "handlers", f"- {module}")]
    if found := layout.find_class(cls, file.parent):
        message_module, definition = found
        source, example = stubs.HANDLER, _example(definition)
        imports = sorted([(message_module, cls), (module, named.snake)])
    else:
        message_module, source, example = module, stubs.HANDLER_AND_MESSAGE, f"{cls}(id=1)"
        imports = [(module, f"{cls}, {named.snake}")]
        steps += _routing_steps(layout, f"{module}.{cls}", wire_name)
    values = {
        "base": base,
        "cls": cls,
        "example": example,
        "function": named.snake,
        "imports": "\n".join(f"from {place} import {names}" for place, names in imports),
        "message_module": message_module,
        "parameter": base.lower(),
        "wire_name": wire_name,
    }
    _make(layout, file, (source, stubs.HANDLER_TEST), values, steps)


def _parse_name(typed: str, suffix: str | None = None) -> _Name:
    text = unicodedata.normalize("NFKC", typed)  # As Python reads a name.
    spaced = re.sub(r"(?<=[^\WA-Z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text)
    words = re.findall(r"[^\s_-]+", spaced)
    if len(words) > 1 and words[-1].lower() == suffix:
        words.pop()
    snake = "_".join(words).lower()
    words = snake.split("_") if text.isupper() else words
    name = _Name("".join(word[:1].upper() + word[1:] for word in words), snake)
    if name.pascal == snake or len(snake) > _LONGEST_NAME or not all(map(_is_python_name, name)):
        raise MessengerError(
            f"{typed[:100]!r} cannot be a Python name. Use up to {_LONGEST_NAME} letters and "
            "digits, as in SendReceipt: start with a letter, and avoid keywords."
        )
    for each in name:
        if each in _USED_BY_STUBS or hasattr(builtins, each):
            raise MessengerError(f"{each} would hide a name that the stub needs. Choose another.")
    if words[0].lower() == "test" or snake in ("tests", "conftest"):
        raise MessengerError(f"{snake} would be taken for a test. Choose another name.")
    return name


def _is_python_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _module_for(layout: Layout, file: Path) -> str:
    module = layout.module_of(file)
    parts = module.split(".")
    if not all(map(_is_python_name, parts)) or "." in "".join(file.parts[-len(parts) : -1]):
        raise MessengerError(
            f"Python could not import {_shown(file)}. Choose another folder with --into."
        )
    if file.with_suffix("").is_dir():
        raise MessengerError(f"{_shown(file.with_suffix(''))} exists, so nothing was written.")
    top = file.parents[len(parts) - 2] if len(parts) > 1 else file
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() != top.parent.resolve()]
    if file.stem in sys.stdlib_module_names:
        shadowed = file.stem
    elif not top.exists() and (
        parts[0] in (*sys.stdlib_module_names, "messenger")
        or PathFinder.find_spec(parts[0], elsewhere)
    ):
        shadowed = parts[0]
    else:
        return module
    raise MessengerError(f"{_shown(file)} would shadow the module {shadowed}. Choose another name.")


def _wire_name(layout: Layout, name: _Name) -> str:
    """One that does not change when the class moves."""
    prefix = "".join(layout.names("name")[:1])
    return f"{prefix}.{name.snake}" if re.fullmatch(r"[\w.-]+", prefix) else name.snake


def _example(definition: ast.ClassDef) -> str:
    """An instance of the user's own class, for the test."""
    required = {
        ast.unparse(field.target): _EXAMPLES.get(ast.unparse(field.annotation))
        for field in definition.body
        if isinstance(field, ast.AnnAssign) and field.value is None
    }
    is_plain = not any(isinstance(getattr(f, "value", None), ast.Call) for f in definition.body)
    bases = {ast.unparse(base).rpartition(".")[2] for base in definition.bases}
    if is_plain and bases <= {"Message", "Event", "BaseModel"} and all(required.values()):
        return f"{definition.name}({', '.join(f'{k}={v}' for k, v in required.items())})"
    # Valid values cannot be guessed, and the stub reads none.
    if definition.decorator_list:
        return f"object.__new__({definition.name})"
    return f"{definition.name}.model_construct()"


def _routing_steps(layout: Layout, path: str, wire_name: str) -> list[str]:
    for rule in layout.names("routing"):
        for name in (path, wire_name):
            if name == rule or (rule.endswith("*") and name.startswith(rule[:-1])):
                return []
    queues = [t for t in layout.names("transports") if t not in layout.names("failure_transport")]
    line = f"{path}: {queues[0] if queues else 'async'}"
    return [_add_step(layout, "routing", line, " to queue it; until then it runs at dispatch")]


def _add_step(layout: Layout, key: str, line: str, why: str = "") -> str:
    file = _shown(layout.file) if layout.file else "the file that `messenger init` writes"
    if layout.settings and not layout.file:
        file = "your settings"
    return f"Add this under `{key}:` in {file}{why}:\n  {line}"


def _make(
    layout: Layout, file: Path, templates: Sequence[str], values: dict[str, str], steps: list[str]
) -> None:
    test = layout.root / "tests" / f"test_{file.name}"
    texts = (Template(template).substitute(values) for template in templates)
    files = dict(zip((file, test), texts, strict=True))
    # A bus does not look into a folder that has no __init__.py.
    packages = (*file.parents[: layout.module_of(file).count(".")], test.parent)
    files |= {folder / "__init__.py": "" for folder in packages if not folder.exists()}
    _write_all(files)
    for path in files:
        print(f"Wrote {_shown(path)}")
    for step in (*steps, f"Run its test:\n  python -m pytest {_shown(test)}"):
        print(f"\n{step}")


def _write_all(files: dict[Path, str]) -> None:
    """All of them, or none."""
    for path in files:
        if os.path.lexists(path):
            raise MessengerError(f"{_shown(path)} exists already, so nothing was written.")
    undo: list[Callable[[], None]] = []
    for path, text in files.items():
        try:
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.append(folder.rmdir)
            with path.open("x", encoding="utf-8") as stream:
                undo.append(path.unlink)
                stream.write(text)
        except OSError as error:
            for step in reversed(undo):
                step()
            raise MessengerError(
                f"Cannot write {_shown(path)} ({error.strerror}), so nothing was written."
            ) from None


def _shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
