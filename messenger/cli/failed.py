"""`messenger failed show | retry | remove`."""

import base64
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from messenger.bus import Bus
from messenger.cli.common import (
    AsJson,
    Config,
    Force,
    confirm,
    counted,
    parsed,
    print_json,
    print_note,
    print_table,
)
from messenger.errors import MessengerError
from messenger.failed import FailedMessage, ReplayReport, Selection
from messenger.units import parse_duration
from messenger.worker.log import printable

app = typer.Typer(help="List, replay or remove the parked messages.", no_args_is_help=True)

_TABLE_MAX, _JSON_MAX = 50, 1000

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...")]
Every = Annotated[bool, typer.Option("--all", help="Every one that the filters let through.")]
TypeName = Annotated[str | None, typer.Option("--type", help="Only this wire name.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only those that failed since: 2h, 2027-01-31 09:00."),
]
TransportName = Annotated[str | None, typer.Option("--transport", help="Only this transport's.")]


@app.command()
def show(
    message_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    most: Annotated[
        int | None,
        typer.Option("--max", min=1, help=f"Default: {_TABLE_MAX}, or {_JSON_MAX} with --json."),
    ] = None,
    type_name: TypeName = None,
    since: Since = None,
    transport: TransportName = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="WORDS", help="Only with these in the error, traceback or body."),
    ] = None,
    newest: Annotated[
        bool, typer.Option("--newest", help="Newest first, where the broker can.")
    ] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List the parked messages, or show one with its body and traceback."""
    most = most or (_JSON_MAX if as_json else _TABLE_MAX)
    ids = [message_id] if message_id else []
    selection = _selection(type_name, since, transport)
    selection["search"] = search
    with Bus.from_yaml(config) as bus:
        if newest:
            messages = bus.failed.page(*ids, limit=most + 1, **selection).messages
        else:
            messages = bus.failed.show(*ids, limit=most + 1, **selection)
    _require_found(ids, (message.id for message in messages))
    if as_json:
        print_json([_as_json(message) for message in messages[:most]])
    elif ids:
        print("\n\n".join(map(_in_full, messages)))
    elif messages:
        headings = ("ID", "TYPE", "TRANSPORT", "ATTEMPTS", "FAILED AT", "ERROR")
        print_table(headings, map(_row, messages[:most]))
    else:
        print("No failed messages.")
    if len(messages) > most:
        print_note(f"These are the first {most:,}, and there are more. Raise --max to read on.")


@app.command()
def retry(
    ids: Ids = None,
    every: Every = False,
    type_name: TypeName = None,
    since: Since = None,
    transport: TransportName = None,
    as_json: AsJson = False,
    force: Annotated[bool, typer.Option("--force", hidden=True)] = False,
    config: Config = None,
) -> None:
    """Put parked messages back on their queues, with their attempts reset."""
    selection = _selection(type_name, since, transport)
    chosen = _chosen(ids, every, selection)
    with Bus.from_yaml(config) as bus:
        report = bus.failed.retry(*chosen, all=every, **selection)
    print_replay(report, as_json)
    _require_found(chosen, report.replayed)


def print_replay(report: ReplayReport, as_json: bool) -> None:
    if as_json:
        print_json({"replayed": report.replayed, "kept": report.kept})
    else:
        print(f"Replayed {counted(len(report.replayed))}.")
    if report.kept:
        message_id, reason = next(iter(report.kept.items()))
        raise MessengerError(f"{counted(len(report.kept))} stayed parked. {message_id}: {reason}")


@app.command()
def remove(
    ids: Ids = None,
    every: Every = False,
    type_name: TypeName = None,
    since: Since = None,
    transport: TransportName = None,
    as_json: AsJson = False,
    force: Force = False,
    config: Config = None,
) -> None:
    """Delete parked messages for good."""
    selection = _selection(type_name, since, transport)
    chosen = _chosen(ids, every, selection)
    with Bus.from_yaml(config) as bus:
        if not chosen:
            confirm("Delete all the matching failed messages for good?", force)
        removed = bus.failed.remove(*chosen, all=every, **selection)
    if as_json:
        print_json({"removed": removed})
    else:
        print(f"Removed {counted(len(removed))}.")
    _require_found(chosen, removed)


def _selection(type_name: str | None, since: str | None, transport: str | None) -> Selection:
    return Selection(type=type_name, since=parsed("--since", _instant, since), transport=transport)


def _instant(text: str) -> datetime:
    """A date with no zone is local time, as the table shows it."""
    try:
        return datetime.fromisoformat(text).astimezone()
    except ValueError:
        return datetime.now(UTC) - timedelta(seconds=parse_duration(text))


def _chosen(ids: list[str] | None, every: bool, selection: Selection) -> list[str]:
    if ids and every:
        raise MessengerError("Give ids or --all, not both.")
    if not (ids or every or any(selection.values())):
        raise MessengerError("Say which: give ids, a filter such as --type, or --all.")
    return ids or []


def _require_found(wanted: list[str], found: Iterable[str]) -> None:
    if missing := sorted(set(wanted).difference(found)):
        raise MessengerError(f"No failed message has the id {', '.join(missing)}.")


def _when(message: FailedMessage) -> str:
    return f"{message.failed_at.astimezone():%Y-%m-%d %H:%M:%S}" if message.failed_at else "-"


def _row(message: FailedMessage) -> tuple[object, ...]:
    error = message.error if len(message.error) <= 100 else f"{message.error[:97]}..."
    name = message.type or "-"
    return message.id, name, message.transport, message.attempts, _when(message), error


def _in_full(message: FailedMessage) -> str:
    facts = {
        "Id": message.id,
        "Type": message.type or "-",
        "Transport": f"{message.transport} (queue {message.queue})",
        "Handler": ", ".join(message.handlers) or "-",
        "Attempts": message.attempts,
        "Failed at": _when(message),
        "Error": message.error,
        "Body": message.body.decode(errors="backslashreplace"),
    }
    lines = [f"{name:<10} {value}" for name, value in facts.items()]
    if message.traceback:
        lines += ["", *message.traceback.splitlines()]
    return "\n".join(map(printable, lines))


def _as_json(message: FailedMessage) -> dict[str, Any]:
    text = message.body.decode(errors="backslashreplace")
    entry = {
        "id": message.id,
        "type": message.type,
        "transport": message.transport,
        "queue": message.queue,
        "attempts": message.attempts,
        "error": message.error,
        "failed_at": message.failed_at and message.failed_at.isoformat(),
        "handlers": message.handlers,
        "traceback": message.traceback,
        "body": text,
    }
    if text.encode() != message.body:
        entry["body_base64"] = base64.b64encode(message.body).decode()
    return entry
