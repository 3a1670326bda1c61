"""As `handlers`, it kills the worker that is about to send the part that the file `doom` names."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from messenger.link import Link
from support.flows import run_part

__all__ = ["run_part"]


def _or_die(send):
    def doomed(link, packet):
        doom = Path(os.environ["JOBS_FOLDER"], "doom")
        with suppress(FileNotFoundError):
            if json.loads(packet.body)["name"] == doom.read_text():
                doom.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        return send(link, packet)

    return doomed


if "consume" in sys.argv:
    Link.submit, Link.send_blocking = _or_die(Link.submit), _or_die(Link.send_blocking)
