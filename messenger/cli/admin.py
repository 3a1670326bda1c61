"""`messenger setup | purge`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from messenger.bus import Bus
from messenger.cli.common import (
    AsJson,
    Config,
    Force,
    Transports,
    confirm,
    counted,
    print_json,
    print_note,
)
from messenger.errors import MessengerError
from messenger.transport import CanPrintSql


def setup(
    transports: Transports = None,
    sql: Annotated[
        bool, typer.Option("--sql", help="Only print the SQL, for a migration.")
    ] = False,
    config: Config = None,
) -> None:
    """Create the queues, exchanges and tables. Safe to repeat."""
    with Bus.from_yaml(config) as bus:
        application = bus.application
        outbox, links = application.targets(transports or ())
        store = application.storage.store if application.storage.is_set and not transports else None
        if sql:
            _print_sql([outbox and outbox.database, *(link.transport for link in links), store])
            return
        steps: dict[str, Callable[[], list[str] | None]] = {}
        if outbox:
            steps["the outbox"] = outbox.database.setup
        for link in links:
            steps[f"{link.name} on {application.dsns[link.name]}"] = partial(bus.setup, link.name)
        if store:
            steps["the store"] = store.setup
        errors = []
        for target, step in steps.items():
            try:
                for warning in step() or ():
                    print_note(f"Warning: {warning}")
                print(f"Set up {target}")
            except MessengerError as error:
                errors.append(f"Cannot set up {target}. {error}")
        if errors:
            raise MessengerError(" ".join(errors))


def _print_sql(targets: list[object]) -> None:
    printers = [target for target in targets if isinstance(target, CanPrintSql)]
    if not printers:
        raise MessengerError("None of these transports is a SQL database.")
    for statement in dict.fromkeys(each for printer in printers for each in printer.setup_sql()):
        print(f"{statement};\n")


def purge(
    transports: Transports = None,
    every: Annotated[bool, typer.Option("--all", help="All but the failure transports.")] = False,
    force: Force = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Delete the waiting messages for good. Parked ones stay."""
    if not (transports or every or force):
        raise MessengerError("Say which: name the transports to purge, or give --all.")
    with Bus.from_yaml(config) as bus:
        names = [link.name for link in bus.application.links_to_purge(transports or ())]
        confirm(f"Delete all the waiting messages of {', '.join(names)} for good?", force)
        purged = bus.purge(*names)
        keeping_delays = [name for name, left in bus.stats(*names).items() if left.delayed is None]
    if as_json:
        print_json(purged)
    else:
        for name, count in purged.items():
            print(f"Purged {counted(count)} from {name}.")
    if keeping_delays:
        print_note(f"Any delayed messages of {', '.join(keeping_delays)} will still arrive.")
