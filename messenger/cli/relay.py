"""`messenger relay`."""

import logging
import threading
from dataclasses import asdict
from typing import Annotated

import typer

from messenger.bus import Bus
from messenger.cli.common import AsJson, Config, counted, print_json, print_table
from messenger.cli.consume import configure_logging
from messenger.errors import MessengerError
from messenger.outbox.tables import Outbox
from messenger.signals import catch
from messenger.worker.chores import Chores

_MOST_LISTED = 100


def relay(
    stop_when_empty: Annotated[
        bool, typer.Option("--stop-when-empty", help="Send what is waiting now, and stop.")
    ] = False,
    stuck: Annotated[
        bool, typer.Option("--stuck", help="Only list the rows whose last try failed, and why.")
    ] = False,
    as_json: AsJson = False,
    config: Config = None,
) -> None:
    """Send on what has been committed to the outbox. Every `consume` does this too."""
    with Bus.from_yaml(config) as bus:
        application = bus.application
        outbox = application.require_outbox("The relay")
        if stuck:
            _list_stuck(outbox, as_json)
            return
        configure_logging(quiet=False, as_json=as_json)
        if stop_when_empty:
            sent = bus.relay()
            print_json({"sent": sent}) if as_json else print(f"Sent {counted(sent)}.")
            if outbox.stuck(1):
                raise MessengerError("Some could not be sent. See `messenger relay --stuck`.")
            return
        chores, stopping = Chores(), threading.Event()
        for number in application.settings.stop_signals:
            catch(number, lambda _: stopping.set())
        logging.getLogger("messenger.outbox").info("Relaying the outbox.")
        chores.start({"relay the outbox": application.relay()})
        stopping.wait()
        chores.stop()
        chores.join()


def _list_stuck(outbox: Outbox, as_json: bool) -> None:
    rows = outbox.stuck(_MOST_LISTED)
    if as_json:
        print_json(list(map(asdict, rows)))
    elif rows:
        print_table(
            ("ROW", "TRANSPORT", "AGE", "REFUSALS", "ERROR"),
            ((r.row, r.transport, f"{r.age:,.0f}s", r.attempts, r.error) for r in rows),
        )
    else:
        print("No row of the outbox is stuck.")
