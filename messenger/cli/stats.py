"""`messenger stats`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from time import sleep
from typing import Annotated

import typer
lazy from rich.console import Console, Group
lazy from rich.live import Live
lazy from rich.table import Table

from messenger.admin import Stats
from messenger.bus import Bus
from messenger.cli.common import AsJson, Config, Transports, print_json, print_note, print_table
from messenger.errors import MessengerError, StoreError
from messenger.operations.statistics import Activity, Statistics
from messenger.units import format_duration
from messenger.worker.log import printable

_COUNTS = ("ready", "delayed", "in_flight", "failed")
_HEADINGS = ("TRANSPORT", "READY", "DELAYED", "IN FLIGHT", "FAILED", "OLDEST")
_WORK_HEADINGS = ("WORKERS", "DONE/S", "WAIT", "RUN")
_REFRESH = 1.0
_RECENT = 20

Rows = dict[str, list[str]]


def stats(
    transports: Transports = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until Ctrl-C.")] = False,
    most: Annotated[
        int | None,
        typer.Option("--max", metavar="N", min=0, help="Exit with 1 if any has more than N ready."),
    ] = None,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Count each transport's messages. A dash is what its broker cannot tell."""
    if watch and most is not None:
        raise typer.BadParameter("it checks once, so leave out --watch", param_hint="--max")
    with Bus.from_yaml(config) as bus:
        found = bus.stats(*(transports or ()))
        if watch:
            with suppress(KeyboardInterrupt):
                (_stream if as_json else _watch)(bus, transports or ())
            return
        if as_json:
            print_json(_as_json(found))
        else:
            print_table(_HEADINGS, _rows(found).values())
            _note_pauses(bus)
    if most is not None:
        _check(found, most)


def _as_json(found: dict[str, Stats]) -> object:
    return {name: {key: getattr(each, key) for key in _COUNTS} for name, each in found.items()}


def _rows(found: dict[str, Stats]) -> Rows:
    return {
        name: [name, *(_count(getattr(each, key)) for key in _COUNTS), _time(each.oldest)]
        for name, each in found.items()
    }


def _count(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _note_pauses(bus: Bus) -> None:
    try:
        if paused := bus.paused():
            print_note(f"Paused until `messenger resume`: {', '.join(paused)}.")
    except StoreError as error:
        print_note(f"Cannot tell what is paused. {error}")


def _check(found: dict[str, Stats], most: int) -> None:
    over = {name: each.ready for name, each in found.items() if (each.ready or 0) > most}
    for name, ready in over.items():
        print_note(f"{name} has {ready:,} ready, which is more than {most:,}.")
    if over:
        raise typer.Exit(1)


def _stream(bus: Bus, transports: Sequence[str]) -> None:
    while True:
        try:
            print(json.dumps(_as_json(bus.stats(*transports))), flush=True)
        except MessengerError as error:
            print_note(str(error))
        sleep(_REFRESH)


def _watch(bus: Bus, transports: Sequence[str]) -> None:
    """A terminal's view is redrawn in place. A pipe gets one after another."""
    console = Console(markup=False, emoji=False, highlight=False)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            rows, status = Rows(), f"{datetime.now():%H:%M:%S}"
            try:
                rows = _rows(bus.stats(*transports))
                status += _add_work(bus, rows)
            except MessengerError as error:
                status += f"  {printable(str(error))}"
            width = max(map(len, rows.values()), default=0)
            table = Table(*(*_HEADINGS, *_WORK_HEADINGS)[:width], box=None, padding=(0, 1, 0, 0))
            for column in table.columns[1:]:
                column.justify = "right"
            for row in rows.values():
                table.add_row(*row)
            if console.is_interactive:
                live.update(Group(table, "", status), refresh=True)
            else:
                console.print(table, status, "", sep="\n")
            sleep(_REFRESH)


def _add_work(bus: Bus, rows: Rows) -> str:
    """Add what the workers report to the rows, and give what there is to say besides."""
    application, paused = bus.application, bus.paused()
    remarks = f"  Paused: {', '.join(paused)}." if paused else ""
    if not (application.storage.is_set and application.settings.statistics):
        return remarks
    statistics = Statistics(application.storage)
    workers, periods = statistics.workers(), statistics.history(_RECENT)
    seconds = application.storage.now() - periods[0].start.timestamp()
    for name, row in rows.items():
        recent = Activity()
        for period in periods:
            recent.add(period.transports.get(name, Activity()))
        row += [
            _count(sum(name in worker.transports for worker in workers)),
            f"{recent.run.count / seconds:,.1f}",
            _time(recent.wait.mean),
            _time(recent.run.mean),
        ]
    busy, slots = sum(w.busy for w in workers), sum(w.concurrency for w in workers)
    return f"  {busy:,} of {slots:,} slots busy.{remarks}"
