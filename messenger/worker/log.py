"""The worker's log: one line for each outcome, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from messenger.envelope import being_handled
from messenger.errors import StoreError, describe
from messenger.tracebacks import format_traceback
from messenger.units import format_duration
from messenger.worker.outcome import Kind, Outcome

logger = logging.getLogger("messenger.worker")

_LEVELS = {Kind.RETRY: logging.WARNING, Kind.FAILED: logging.ERROR}
_LONGEST_ERROR = 500


def log_outcome(outcome: Outcome, transport: str) -> None:
    level, error = _LEVELS.get(outcome.kind, logging.INFO), outcome.error
    if outcome.kind is Kind.RELEASED and error and isinstance(error.__cause__, StoreError):
        level, error = logging.WARNING, error.__cause__
    if not logger.isEnabledFor(level):
        return
    fields: dict[str, Any] = {
        "outcome": outcome.kind.value,
        "type": outcome.type,
        "id": outcome.id,
        "attempt": outcome.attempt,
        "duration_ms": round(outcome.seconds * 1000, 2),
        "transport": transport,
    }
    line = (
        f"{outcome.kind:<9} {outcome.type} id={outcome.id} attempt={outcome.attempt} "
        f"duration={format_duration(outcome.seconds)}"
    )
    if outcome.delay is not None:
        fields["next_in_ms"] = round(outcome.delay * 1000)
        line += f" next_in={format_duration(outcome.delay)}"
    if error is not None and level > logging.INFO:
        fields["error"] = describe(error)[:_LONGEST_ERROR]
        line += f"  {fields['error']}"
    # Only the final failure carries its exception: that is what error trackers report.
    is_final = level == logging.ERROR
    exc_info = (type(error), error, error.__traceback__) if error is not None and is_final else None
    record = logger.makeRecord(logger.name, level, __file__, 0, printable(line), (), exc_info)
    record.messenger, record.messenger_id = fields, outcome.id
    try:
        logger.handle(record)
    except Exception:  # Formatting the error runs its own code, which must not stop the worker.
        record.exc_info = None
        logger.handle(record)


def printable(text: str) -> str:
    """Text from a message cannot start a line of its own, or steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def tag_records() -> None:
    """Give every log record a `messenger_id`: that of the message being handled, or None.

    Not `message_id`, as logging refuses an `extra` whose name a record already has.
    """
    make_record = logging.getLogRecordFactory()

    def make_tagged_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record, envelope = make_record(*args, **kwargs), being_handled.get()
        record.messenger_id = envelope and envelope.id
        return record

    logging.setLogRecordFactory(make_tagged_record)


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        if not hasattr(record, "messenger"):
            return super().format(record)
        # An outcome is one line; `messenger failed show ID` has the traceback.
        return f"{self.formatTime(record, self.datefmt)} {record.levelname:<7} {record.msg}"

    def formatMessage(self, record: logging.LogRecord) -> str:
        line, id = super().formatMessage(record), getattr(record, "messenger_id", None)
        return f"{line} id={printable(id)}" if id else line


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "messenger", {}),
        }
        if id := getattr(record, "messenger_id", None):
            entry["id"] = id
        if record.exc_info and record.exc_info[1] is not None:
            entry["traceback"] = format_traceback(record.exc_info[1])
        return json.dumps(entry)
