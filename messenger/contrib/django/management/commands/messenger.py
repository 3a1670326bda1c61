"""`manage.py messenger`: the `messenger` command, on Django's bus."""

import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from messenger import cli
from messenger.bus import framework_bus
from messenger.contrib import django as integration


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs a command of Messenger: consume, failed, stats and so on."
    requires_system_checks = ()

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def run_from_argv(self, argv: list[str]) -> None:
        djangos = ArgumentParser(add_help=False, allow_abbrev=False)
        for option in ("--settings", "--pythonpath"):  # manage.py has acted on these already.
            djangos.add_argument(option)
        _run(djangos.parse_known_args(argv[2:])[1])

    def handle(self, *arguments: str, **options: Any) -> None:
        """For `call_command`."""
        try:
            with (
                redirect_stdout(options.get("stdout") or sys.stdout),
                redirect_stderr(options.get("stderr") or sys.stderr),
            ):
                _run(list(arguments))
        except SystemExit as exit:
            if exit.code:
                raise CommandError("The command failed.", returncode=exit.code) from None


def _run(arguments: list[str]) -> None:
    token = framework_bus.set(lambda: integration.bus)
    try:
        cli.main(arguments, "manage.py messenger")
    finally:
        framework_bus.reset(token)
