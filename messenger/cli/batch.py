"""`messenger batch list | show | cancel | retry`."""

import time
from datetime import datetime
from typing import Annotated, Any

import typer
lazy from rich.console import Console
lazy from rich.progress import MofNCompleteColumn, Progress, TextColumn

from messenger.batch_status import BatchStatus
from messenger.bus import Bus
from messenger.cli.common import AsJson, Config, counted, print_json, print_table
from messenger.cli.failed import print_replay
from messenger.errors import BatchError
from messenger.worker.log import printable
from messenger.workflows.ledger import no_such_batch

app = typer.Typer(help="List, follow, cancel or retry batches.", no_args_is_help=True)

BatchId = Annotated[str, typer.Argument(metavar="ID")]

_COUNTS = ("total", "pending", "processed", "succeeded", "failed", "skipped", "progress")
_WATCH_INTERVAL = 0.2


@app.command("list")
def list_batches(
    most: Annotated[int, typer.Option("--max", min=1, help="How many.")] = 50,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """List the batches, newest first."""
    with Bus.from_yaml(config) as bus:
        batches = bus.batches.newest(most)
    if as_json:
        print_json(list(map(_as_json, batches)))
    elif batches:
        headings = ("ID", "NAME", "STATE", "PROGRESS", "TOTAL", "PENDING", "FAILED", "CREATED")
        print_table(headings, map(_row, batches))
    else:
        print("No batches.")


@app.command()
def show(
    id: BatchId,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow it to its end.")] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Show one batch."""
    with Bus.from_yaml(config) as bus:
        batch = _find(bus, id)
        _print(_watch(batch) if watch else batch, as_json)


@app.command()
def cancel(
    id: BatchId,
    force: Annotated[
        bool, typer.Option("--force", help="Finish now, as for members that were purged.")
    ] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Skip the members that have not started."""
    with Bus.from_yaml(config) as bus:
        _print(bus.batches.cancel(id, force=force), as_json)


@app.command()
def retry(id: BatchId, as_json: AsJson = False, config: Config = None) -> None:
    """Replay the members that failed."""
    with Bus.from_yaml(config) as bus:
        print_replay(bus.failed.retry(batch=_find(bus, id).id), as_json)


def _find(bus: Bus, id: str) -> BatchStatus:
    if (batch := bus.find_batch(id)) is None:
        raise no_such_batch(id)
    return batch


def _watch(batch: BatchStatus) -> BatchStatus:
    name = TextColumn("{task.description}", markup=False)
    failures = TextColumn("{task.fields[failed]:,} failed")
    columns = (name, *Progress.get_default_columns()[1:], MofNCompleteColumn(), failures)
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task(printable(batch.name or batch.id), failed=0)
        while True:
            bar.update(task, total=batch.total, completed=batch.processed, failed=batch.failed)
            if batch.finished:
                return batch
            time.sleep(_WATCH_INTERVAL)
            if (latest := batch.actions.find(batch.id)) is None:
                raise BatchError(f"The batch {batch.id} has finished, and been pruned.")
            batch = latest


def _print(batch: BatchStatus, as_json: bool) -> None:
    if as_json:
        return print_json(_as_json(batch))
    failure = batch.failure
    facts = {
        "Id": batch.id,
        "Name": batch.name or "-",
        "State": batch.state,
        "Progress": f"{batch.progress}% of {counted(batch.total, 'member')}",
        **{name.title(): f"{getattr(batch, name):,}" for name in _COUNTS[3:6] + _COUNTS[1:2]},
        "Created": _when(batch.created_at),
        "Finished": _when(batch.finished_at),
        **({"Failure": f"{failure.type} {failure.id}: {failure.error}"} if failure else {}),
    }
    return print("\n".join(printable(f"{name:<10} {value}") for name, value in facts.items()))


def _row(batch: BatchStatus) -> tuple[object, ...]:
    counts = (f"{count:,}" for count in (batch.total, batch.pending, batch.failed))
    name, progress = batch.name or "-", f"{batch.progress}%"
    return batch.id, name, batch.state, progress, *counts, _when(batch.created_at)


def _when(instant: datetime | None) -> str:
    return f"{instant.astimezone():%Y-%m-%d %H:%M:%S}" if instant else "-"


def _as_json(batch: BatchStatus) -> dict[str, Any]:
    plain = ("id", "name", "state", *_COUNTS, "finished", "cancelled")
    instants = {
        name: getattr(batch, name) for name in ("created_at", "cancelled_at", "finished_at")
    }
    return {
        **{name: getattr(batch, name) for name in plain},
        **{name: instant and instant.isoformat() for name, instant in instants.items()},
        "failure": batch.failure and batch.failure.model_dump(),
    }
