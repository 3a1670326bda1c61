"""The `messenger` command."""

import logging
import sys

import typer

from messenger.cli import (
    admin,
    batch,
    consume,
    control,
    dashboard,
    debug,
    dispatch,
    failed,
    init,
    make,
    relay,
    stats,
)
from messenger.cli.common import print_error
from messenger.errors import MessengerError

app = typer.Typer(
    help="Typed messages, routed by YAML, retried and never lost.",
    no_args_is_help=True,
    add_completion=False,
    # These would print local variables, the DSN among them.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(init.init)
app.command()(consume.consume)
app.command()(relay.relay)
app.command()(dispatch.dispatch)
app.add_typer(failed.app, name="failed")
app.add_typer(batch.app, name="batch")
app.command()(stats.stats)
app.command()(control.pause)
app.command()(control.resume)
app.command()(control.stop_workers)
app.command()(dashboard.dashboard)
app.command()(admin.setup)
app.command()(admin.purge)
app.command()(debug.debug)
app.add_typer(make.app, name="make")


@app.command(
    hidden=True, context_settings={"ignore_unknown_options": True, "allow_extra_args": True}
)
def worker() -> None:
    # Celery's word, for which the nearest command would be stop-workers.
    raise MessengerError("The command that runs a worker is `messenger consume`.")


def main(arguments: list[str] | None = None, name: str = "messenger") -> None:
    for library in ("aiormq", "aio_pika", "amqp"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    try:
        app(arguments, prog_name=name)
    except MessengerError as error:
        print_error(" ".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(1)
