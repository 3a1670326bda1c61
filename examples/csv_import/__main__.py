"""`python -m examples.csv_import`: one import that runs to its end, and one that is cancelled."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.progress import Progress

from examples.csv_import import importing
from messenger import Bus

ROWS = 10_000


def write_people(file: Path) -> None:
    rows = (f"Person {n},person{n}{'@' if n % 4000 else '.'}example.com" for n in range(ROWS))
    file.write_text("\n".join(["name,email", *rows]))


def run_import(bus: Bus, file: Path, database: Path, cancel_at: int | None = None) -> None:
    batch = bus.find_batch(bus.dispatch(importing.import_of(file, database)).id)
    with ThreadPoolExecutor() as threads, Progress() as bar:
        worker = bus.worker(stop_when_empty=True)  # In production: `messenger consume`.
        working = threads.submit(worker.run)
        task = bar.add_task(batch.name, total=batch.total)
        try:
            while not (batch.finished or working.done()):
                time.sleep(0.02)
                batch = batch.fresh()
                bar.update(task, completed=batch.processed)
                if cancel_at and batch.progress >= cancel_at and not batch.cancelled:
                    batch.cancel()
            working.result()
        finally:
            worker.stop()


logging.disable()  # The failures are listed below.

with TemporaryDirectory() as folder:
    write_people(people := Path(folder, "people.csv"))
    transports = {"async": f"sqlite:///{folder}/queue.db"}
    with Bus([importing], transports=transports, routing={"*": "async"}) as bus:
        print(f"# Importing {ROWS:,} rows, a few of them bad.")
        run_import(bus, people, Path(folder, "first.db"))
        for parked in bus.failed.show():
            print(parked.error)

        print("\n# The same file again, cancelled a fifth of the way through.")
        run_import(bus, people, Path(folder, "second.db"), cancel_at=20)
