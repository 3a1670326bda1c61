"""`python -m examples.podcast`: a step is retried, one fails for good, and a replay resumes."""

import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from examples.podcast import pipeline
from messenger import Bus

logging.disable()  # The handlers tell the story.

with TemporaryDirectory() as folder:
    transports = {"async": f"sqlite:///{folder}/queue.db"}
    with Bus([pipeline], transports=transports, routing={"*": "async"}) as bus:
        print("# One dispatch sends the chain. The disk is full, so its third step fails.")
        bus.dispatch(pipeline.release("On queues", Path(folder)))
        os.environ["DISK"] = "full"
        bus.consume(stop_when_empty=True)

        print("\n# There is room again. Replaying the failed step resumes the chain.")
        del os.environ["DISK"]
        bus.failed.retry(all=True)
        bus.consume(stop_when_empty=True)
