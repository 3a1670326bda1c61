"""A measured process: calls `module:function`, and prints the result as JSON."""

import cProfile
import json
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from benchmarks.job import Job


@contextmanager
def profiled(path: str) -> Iterator[None]:
    with cProfile.Profile() as profile:
        try:
            yield
        finally:
            profile.dump_stats(path)


def main(target: str, arguments: str) -> None:
    function, profile = pkgutil.resolve_name(f"benchmarks.{target}"), Job.from_environment().profile
    with profiled(f"{profile}.{function.__name__}.prof") if profile else nullcontext():
        print(json.dumps(function(*json.loads(arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
