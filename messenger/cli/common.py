"""Options, parsing and output that several commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from messenger.worker.log import printable

Config = Annotated[
    Path | None,
    typer.Option(
        "--config",
        "-c",
        metavar="FILE",
        help="Default: $MESSENGER_CONFIG, config/messenger.yaml or messenger.yaml.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", "--yes", "-y", help="Do not ask first.")]
Transports = Annotated[list[str] | None, typer.Argument(metavar="[TRANSPORT]...")]


def parsed[T](option: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def confirm(question: str, force: bool) -> None:
    """Asks a person at a terminal. A script has said what it wants already."""
    if not force and sys.stdin.isatty():
        typer.confirm(question, abort=True)


def counted(count: int, noun: str = "message") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_error(text: str) -> None:
    print_note(f"Error: {text}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that never wrap, so that an id can be copied or piped."""
    lines = [list(headings), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        text = "  ".join(map(str.ljust, line, widths, strict=True)).rstrip()
        typer.secho(text, bold=index == 0)
