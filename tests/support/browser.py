"""Headless Chromium, and the dashboard as a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from selenium import webdriver

from support.servers import unavailable
from support.waiting import wait_until

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1280,900",
)


def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    program, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        unavailable("This test needs a browser: install chromium and chromium-driver.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@contextmanager
def served(project, *arguments):
    """Gives its address."""
    log = project.root / "dashboard.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "messenger", "dashboard", "--port", "0", *arguments],
            cwd=project.root,
            env=project.environment,
            stdout=output,
            stderr=output,
        )
    try:
        yield wait_until(lambda: re.search(r"http://\S+/", log.read_text()), 60, log.read_text)[0]
    finally:
        process.terminate()
        process.wait(30)
    assert "Traceback" not in log.read_text(), log.read_text()
