"""`PYTHONPATH=tests python -m soak`"""

import argparse
import sys

import pytest

from soak.run import soak

BACKENDS = ("amqp", "redis", "postgres")


def _enough(text):
    if int(text) < 200:
        raise argparse.ArgumentTypeError("it takes at least 200 for faults to strike mid-stream")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        prog="python -m soak",
        description="Send messages through private servers while workers, the broker and the "
        "links fail. Exits with 1 if a message is lost or a worker's memory grows.",
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--messages", type=_enough, default=100_000, help="for each backend")
    parser.add_argument("--backends", nargs="+", choices=[*BACKENDS, "mysql"], default=BACKENDS)
    parser.add_argument("--lease", help="such as 2s; by default, the transport's own")
    options = parser.parse_args()
    print(f"Seed {options.seed}, {options.messages:,} messages a backend", flush=True)
    has_failed = False
    for backend in options.backends:
        try:
            report = soak(
                backend, seed=options.seed, messages=options.messages, lease=options.lease
            )
        except (AssertionError, pytest.skip.Exception, pytest.fail.Exception) as error:
            print(f"{backend}\n  FAILED: {error}", flush=True)
            has_failed = True
        else:
            print(report, flush=True)
            has_failed |= bool(report.problems())
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
