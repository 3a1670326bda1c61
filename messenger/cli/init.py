"""`messenger init`: the smallest project that works."""

import re
from pathlib import Path
from typing import Annotated

import typer

from messenger.errors import MessengerError

_CONFIG = """\
name: '{name}'  # The prefix of your queues' names.
handlers: [hello]  # The modules or packages that hold your handlers.

transports:
  async:
    # For RabbitMQ: MESSENGER_DSN=amqp://guest:guest@localhost
    dsn: ${{MESSENGER_DSN:-sqlite:///var/messenger.db}}
    retry_strategy: {{max_retries: 3, delay: 1s, multiplier: 2}}

routing:
  hello.*: async
"""

_MODULE = """\
from messenger import Message, handler


class Hello(Message, name="hello"):
    name: str


@handler
def greet(message: Hello) -> None:
    print(f"Hello, {message.name}!")
"""


def init(
    folder: Annotated[Path, typer.Argument(help="The project's root.")] = Path(),
) -> None:
    """Write config/messenger.yaml and a first message and handler. Overwrites nothing."""
    name = re.sub(r"[^a-z0-9]+", "_", folder.resolve().name.lower()).strip("_")[:64] or "app"
    files = {
        folder / "config" / "messenger.yaml": _CONFIG.format(name=name),
        folder / "hello.py": _MODULE,
    }
    for path in (*files, folder / "messenger.yaml"):
        if path.exists():
            raise MessengerError(f"{path} exists already, so nothing was written.")
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        except OSError as error:
            raise MessengerError(f"Cannot write {path}: {error.strerror}.") from None
        print(f"Wrote {path}")
    print("\nNow try:")
    print("""  messenger dispatch hello '{"name": "world"}'""")
    print("  messenger consume --stop-when-empty")
