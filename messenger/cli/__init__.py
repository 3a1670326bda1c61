"""The `messenger` command. Only the command that is run gets imported, so that help is quick."""

import gc
import logging
import sys
from importlib import import_module
from types import ModuleType

import typer

from messenger.errors import MessengerError
lazy from messenger.cli.common import print_error

# Each with its module, which has a function of its name or else a group of commands, `app`.
COMMANDS = {
    "init": ("init", "Write config/messenger.yaml and a first message and handler."),
    "consume": ("consume", "Handle messages from the transports, earlier ones first."),
    "relay": ("relay", "Send on what has been committed to the outbox."),
    "dispatch": ("dispatch", "Dispatch a message, or one for each line of standard input."),
    "failed": ("failed", "List, replay or remove the parked messages."),
    "batch": ("batch", "List, follow, cancel or retry batches."),
    "stats": ("stats", "Count each transport's messages."),
    "pause": (
        "control",
        "Have all workers leave these transports alone, or all of them, until `resume`.",
    ),
    "resume": ("control", "End the pause of these transports, or of all."),
    "stop-workers": (
        "control",
        "Have every worker finish what it runs and exit, to be started again on new code.",
    ),
    "dashboard": (
        "dashboard",
        "Serve the dashboard: queues, workers, failed messages, batches and schedules.",
    ),
    "setup": ("admin", "Create the queues, exchanges and tables."),
    "purge": ("admin", "Delete the waiting messages for good."),
    "debug": ("debug", "Explain the transports, routes, handlers, middleware and schedules."),
    "make": ("make", "Write a typed stub and its test."),
}


def main(arguments: list[str] | None = None, name: str = "messenger") -> None:
    for library in ("aiormq", "aio_pika", "amqp"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    words = sys.argv[1:] if arguments is None else arguments
    try:
        _app_for(next((word for word in words if word != "--"), ""))(arguments, prog_name=name)
    except MessengerError as error:
        print_error(" ".join([str(error), *getattr(error, "__notes__", ())]))
        sys.exit(1)


def _app_for(chosen: str) -> typer.Typer:
    if chosen == "worker":  # Celery's word, to which the nearest of ours is stop-workers.
        raise MessengerError("The command that runs a worker is `messenger consume`.")
    if chosen.partition("=")[0] in ("--config", "-c"):
        raise MessengerError("Options follow the command, as in `messenger stats --config FILE`.")
    app = typer.Typer(
        help="Typed messages, routed by YAML, retried and never lost.",
        no_args_is_help=True,
        add_completion=False,
        # These would print local variables, the DSN among them.
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, (home, summary) in COMMANDS.items():
        if name != chosen:
            app.command(name, help=summary)(lambda: None)  # Only ever listed.
            continue
        module = _import_for_good(f"messenger.cli.{home}")
        if group := getattr(module, "app", None):
            app.add_typer(group, name=name)
        else:
            app.command(name)(getattr(module, name.replace("-", "_")))
    return app


def _import_for_good(name: str) -> ModuleType:
    """The collector would walk all of it many times over, and again at exit, to free nothing."""
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
