"""What a user's type checker makes of the public interface."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import messenger

PROGRAM = Path(__file__).with_name("typed") / "program.py"
SOURCE = str(Path(messenger.__file__).parents[1])
LINES = dict(enumerate(PROGRAM.read_text().splitlines(), 1))
WRONG = {n for n, line in LINES.items() if line.endswith("# wrong")}

pytestmark = pytest.mark.timeout(300)


def check(folder, *command):
    shutil.copy(PROGRAM, folder)
    env = {**os.environ, "MYPYPATH": SOURCE, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=folder, env=env, capture_output=True, text=True
    )
    output = done.stdout + done.stderr
    errors = [(int(n), text) for n, text in re.findall(r"program\.py:(\d+).*? error: (.*)", output)]
    anys = {n for n, text in errors if text.startswith("Expression")}
    assert {n for n, text in errors if not text.startswith("Expression")} == WRONG, output
    # To mypy a decorator of any function has an Any in it. The program checks what comes out.
    assert all(n in WRONG or LINES[n].startswith("@") for n in anys), output


def test_mypy_finds_no_any_and_catches_each_wrong_call(tmp_path):
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nstrict = True\nfollow_imports = silent\n[mypy-program]\ndisallow_any_expr = True\n"
    )
    check(tmp_path, "mypy", "program.py")


def test_pyright_knows_each_type_and_catches_each_wrong_call(tmp_path):
    settings = {"typeCheckingMode": "strict", "extraPaths": [SOURCE]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    check(tmp_path, "pyright", "--pythonpath", sys.executable)
