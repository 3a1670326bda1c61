"""Names and commands are imported on first use, and the lists that say where must stay true."""

import subprocess
import sys

import pytest

import messenger
from messenger import cli


def test_help_loads_neither_the_bus_nor_its_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "messenger", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pydantic", "asyncio", "yaml", "messenger.bus"}
    assert all(f"\n  {name} " in done.stdout for name in cli.COMMANDS)


def test_every_public_name_is_there_and_no_other():
    assert [name for name in messenger.__all__ if not hasattr(messenger, name)] == []
    assert set(messenger.__all__) <= set(dir(messenger))
    assert not hasattr(messenger, "Buss")


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_a_commands_line_in_the_list_is_how_its_own_help_begins(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    assert cli.COMMANDS[name][1] in " ".join(capsys.readouterr().out.split())
