"""The traceback that is kept with a failure."""

import os
import traceback
from pathlib import Path

from messenger.errors import UndecodableMessage, WorkerCrashed, describe

_OUR_CODE = f"{Path(__file__).parent}{os.sep}"


def format_traceback(error: BaseException) -> str:
    """Without our own frames, which are the same for every failure."""
    if isinstance(error, UndecodableMessage | WorkerCrashed):
        return ""
    try:
        report = traceback.TracebackException.from_exception(error, lookup_lines=False)
        report.stack[:] = [f for f in report.stack if not f.filename.startswith(_OUR_CODE)]
        text = "".join(report.format())
    except Exception:  # The error's own attributes are the user's code too.
        text = "".join(traceback.format_tb(error.__traceback__)) + describe(error)
    return text.encode(errors="backslashreplace").decode()
