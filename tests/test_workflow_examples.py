"""The examples of a chain and of a batch, run as their pages say."""

import re
import subprocess
import sys
from pathlib import Path


def run(example):
    command = [sys.executable, "-m", f"examples.{example}"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[1], timeout=120, text=True)


def test_the_podcast_is_published_after_a_retry_a_failure_and_a_replay():
    story = run("podcast")
    assert re.findall(r"^(\d|To the host)", story, re.MULTILINE) == [*"112", "To the host", *"34"]
    assert "stopped at podcast.draw_waveform. Unrecoverable: The disk is full." in story


def test_one_import_runs_to_its_end_and_one_is_cancelled():
    story = run("csv_import")
    assert "Done: 9,997 imported, 3 failed, 0 skipped. The table has 9,997 rows." in story
    assert "Line 4002: 'person4000.example.com' is not an address." in story
    [report] = re.findall("Cancelled: .*", story.replace(",", ""))
    imported, failed, skipped, rows = map(int, re.findall(r"\d+", report))
    assert (imported + failed + skipped, rows, skipped > 0) == (10_000, imported, True)
