"""`python -m benchmarks`: tables on standard output, progress on standard error."""

import argparse
import os
import platform
import signal
import sys
import time
from pathlib import Path

from benchmarks import chart, sections
from benchmarks.bench import Bench, note
from benchmarks.job import SERVERS
from benchmarks.systems import SYSTEMS
from benchmarks.trial import ROOT

SIZE, QUICK_SIZE, SMALLEST_SIZE = 10_000, 1_000, 100
SECTIONS = sections.discover()


def parse() -> argparse.Namespace:
    listing = (f"  {name:10}{module.__doc__}" for name, module in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(["sections:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="default: all")
    add("--cell", action="append", default=[], metavar="TEXT", help="cells with this in the name")
    add("--system", action="append", default=[], choices=SYSTEMS, help="only this system")
    add("--list", action="store_true", help="name the cells, and measure nothing")
    add("--rounds", type=int, help="default: 3, or 1 for the long cells")
    add("--size", type=int, help=f"every count grows with it; default: {SIZE}")
    add("--quick", action="store_true", help=f"--rounds 1 --size {QUICK_SIZE}")
    add("--queue-type", choices=["quorum", "classic"], default="quorum")
    add("--set", action="append", default=[], type=knob, metavar="KNOB=N", help="retune a peer")
    add("--profile", type=Path, metavar="FOLDER", help="profile our processes, on all threads")
    add("--chart", action="store_true", help="write docs/performance.svg")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    if options.size is None:
        options.size = QUICK_SIZE if options.quick else SIZE
    if options.rounds is None and options.quick:
        options.rounds = 1
    if options.size < SMALLEST_SIZE or (options.rounds is not None and options.rounds < 1):
        parser.error(f"--size is at least {SMALLEST_SIZE}, and --rounds at least 1")
    return options


def knob(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, int(value)


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `timeout` cleans up too.
    bench = Bench(options)
    if not options.list:
        machine = f"{os.cpu_count()} cores, {platform.machine()}"
        print(f"Python {platform.python_version()}, {machine}, size {options.size:,}.")
    for name in options.sections or SECTIONS:
        bench.section, started = name, time.monotonic()
        for table in filter(None, SECTIONS[name].run(bench)):
            print(f"\n{table}", flush=True)
        if (seconds := time.monotonic() - started) > 1:
            note(f"The section {name} took {seconds:.0f} s.")
    if not bench.matched:
        sys.exit("No cell matches. --list names them.")
    if bench.failed:
        variables = ", ".join(variable for variable, _ in SERVERS.values())
        sys.exit(f"Failed: {', '.join(bench.failed)}.\nThe servers' URLs come from {variables}.")
    if options.chart:
        if not bench.charted:
            sys.exit("There is nothing to chart: run `peers` or `sql` with all their systems.")
        (ROOT / "docs" / "performance.svg").write_text(chart.draw(bench.charted))


try:
    main()
except KeyboardInterrupt:
    sys.exit(130)
