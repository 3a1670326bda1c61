"""Messenger beside Dramatiq on one RabbitMQ: messages a second, and the ratios."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from secrets import token_hex
from statistics import median

from cleanup import delete_everything

HERE = Path(__file__).parent
OUR_WORKER = ["-m", "messenger", "consume", "--quiet", "--config", "messenger.yaml"]
# One thread and a deep prefetch are Dramatiq's fastest settings for this handler.
THEIR_WORKER = ["-m", "dramatiq", "with_dramatiq", "--processes", "1", "--threads", "1"]

# Our row, and the row of Dramatiq's that it is compared with.
ROWS = {
    "Consume, `async def` handler": "consume",
    "Consume, blocking handler": "consume",
    "One blocking `dispatch` at a time": "publish",
    "`adispatch` from 90 tasks": "publish",
    "`dispatch_many`": "publish",
}


def publish(environment: dict[str, str], *script: str) -> float:
    command = [sys.executable, *script]
    return float(subprocess.check_output(command, cwd=HERE, env=environment, timeout=600))


def consume(environment: dict[str, str], worker: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "rate"), Path(folder, "log")
        environment = {**environment, "BENCH_RESULT": str(result)}
        with log.open("w") as output:
            command = [sys.executable, *worker]
            process = subprocess.Popen(command, cwd=HERE, env=environment, stderr=output)
        try:
            deadline = time.monotonic() + 600
            while not (result.exists() and result.read_text().endswith("\n")):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The worker did not finish:\n{log.read_text()}")
                time.sleep(0.1)
            return float(result.read_text())
        finally:
            process.terminate()
            process.wait()


def one_round(queue_type: str, count: int) -> dict[str, float]:
    name = f"bench{token_hex(4)}"
    environment = {
        **os.environ,
        "BENCH_NAME": name,
        "BENCH_QUEUE_TYPE": queue_type,
        "BENCH_COUNT": str(count),
        "dramatiq_queue_prefetch": "200",
    }
    consume_async, consume_blocking, singly, tasks, many = ROWS
    try:
        return {
            "publish": publish(environment, "with_dramatiq.py"),
            "consume": consume(environment, THEIR_WORKER),
            many: publish(environment, "with_messenger.py", "many", "async"),
            consume_async: consume(environment, OUR_WORKER),
            singly: publish(environment, "with_messenger.py", "singly", "blocking"),
            consume_blocking: consume(environment, OUR_WORKER),
            tasks: publish(environment, "with_messenger.py", "tasks"),
        }
    finally:
        delete_everything(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queue-types", nargs="+", default=["quorum", "classic"])
    arguments = parser.parse_args()
    for queue_type in arguments.queue_types:
        rates = defaultdict(list)
        for _ in range(arguments.rounds):
            for row, rate in one_round(queue_type, arguments.count).items():
                rates[row].append(rate)
        print(f"\n| {queue_type.capitalize()} queues | Messenger | Dramatiq | Ratio |")
        print("|---|--:|--:|--:|")
        for ours, theirs in ROWS.items():
            ratio = median(rates[ours]) / median(rates[theirs])
            print(f"| {ours} | {cell(rates[ours])} | {cell(rates[theirs])} | {ratio:.2f}x |")


def cell(rates: list[float]) -> str:
    return f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


if __name__ == "__main__":
    main()
