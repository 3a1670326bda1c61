"""`messenger setup | purge`."""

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
        links = bus.application.links_named(transports or ())
        storage = bus.application.storage
        store = storage.store if storage.is_set and not transports else None
        if sql:
            _print_sql([*(link.transport for link in links), store])
            return
        for link in links:
            for warning in bus.setup(link.name):
                print_note(f"Warning: {warning}")
            print(f"Set up {link.name} on {bus.application.dsns[link.name]}")
        if store:
            store.setup()
            print("Set up the store")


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
