"""`messenger make`: where its files go, and that they work."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import messenger
from messenger import MessengerError
from messenger.cli.make import app

CONFIG = """\
name: shop
handlers: [{handlers}]
transports:
  jobs: ${{NOT_SET_ANYWHERE}}
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MESSENGER_CONFIG", raising=False)
    return tmp_path


def lay_out(handlers="shop", files="shop/__init__.py", more=""):
    for name in ("config/messenger.yaml", *files.split()):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    Path("config/messenger.yaml").write_text(CONFIG.format(handlers=handlers) + more)


def make(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(*arguments):
    before = snapshot()
    with pytest.raises(MessengerError) as raised:
        make(*arguments)
    assert snapshot() == before
    return str(raised.value)


def run(*arguments):
    source = str(Path(messenger.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        env={**os.environ, "MYPYPATH": source, "NOT_SET_ANYWHERE": "sqlite:///queue.db"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_project(tests):
    assert f"{tests} passed" in run("pytest", "-q", "-p", "no:cacheprovider")
    run("ruff", "check", "--isolated", "--select", "E,W,F,I,B,UP,SIM,RET,RUF")
    run("ruff", "format", "--isolated", "--check")
    run("mypy", "--strict", "--follow-imports=silent", "shop", "tests")


@pytest.mark.timeout(300)
def test_the_stubs_pass_their_tests_and_the_linters():
    lay_out()
    Path("shop/orders.py").write_text(
        "from datetime import date\n\nfrom messenger import Message\n\n\n"
        "class Ship(Message):\n    on: date\n\n\n"
        "class Pack(Message):\n    label: str\n    boxes: int = 1\n"
    )
    make("message", "SendReceipt")
    make("handler", "SendReceipt")
    make("handler", "refund-order")
    make("handler", "BookCarrier", "--message", "Ship")
    make("handler", "pack")
    make("middleware", "AuditMiddleware")
    make("listener", "SendWelcome", "--event", "UserRegistered")
    make("listener", "GrantCredit", "--event", "UserRegistered")
    assert "from shop.send_receipt import" in Path("shop/send_receipt_handler.py").read_text()
    assert 'Pack(label="text")' in Path("tests/test_pack_handler.py").read_text()
    check_project(tests=8)


def test_a_second_listener_shares_the_event_of_the_first():
    lay_out()
    make("listener", "SendWelcome", "--event", "user_registered")
    make("listener", "GrantCredit", "--event", "UserRegistered")
    first, second = (
        ast.unparse(ast.parse(Path(f"shop/{name}_listener.py").read_text()))
        for name in ("send_welcome", "grant_credit")
    )
    assert "class UserRegistered(Event, name='shop.user_registered')" in first
    assert "from shop.send_welcome_listener import UserRegistered" in second


def test_following_the_advice_gets_a_message_to_a_worker():
    lay_out("shop.handlers", "shop/__init__.py shop/handlers.py")
    said = make("handler", "SendReceipt") + make("middleware", "audit")
    module, route, middleware = (
        line.strip() for line in said.splitlines() if line.startswith(("  - ", "  shop."))
    )
    lay_out(module[2:], more=f"routing:\n  {route}\nmiddleware:\n  {middleware}\n")
    run("messenger", "dispatch", "shop.send_receipt", '{"id": 7}')
    assert "1 handled" in run("messenger", "consume", "--stop-when-empty")


def test_there_is_no_advice_on_what_is_set_up_already():
    lay_out(more="routing: {shop.*: jobs}\n")
    assert "Add this" not in make("handler", "SendReceipt")


@pytest.mark.parametrize(
    ("handlers", "files", "kind", "expected"),
    [
        ("hello", "hello.py", "handler", "pay_handler.py"),
        ("shop.handlers", "shop/handlers.py", "handler", "shop/pay_handler.py"),
        ("shop.handlers.refund", "shop/handlers.py", "message", "shop/pay.py"),
        ("shop", "shop/handlers/__init__.py", "listener", "shop/handlers/pay_listener.py"),
        ("shop.handlers", "shop/handlers/__init__.py", "message", "shop/pay.py"),
        ("shop.app", "shop/app.py shop/messages/__init__.py", "message", "shop/messages/pay.py"),
        ("elsewhere, shop", "src/shop/__init__.py", "middleware", "src/shop/pay_middleware.py"),
    ],
)
def test_a_stub_goes_where_the_project_keeps_such_things(handlers, files, kind, expected):
    lay_out(handlers, files)
    assert f"Wrote {expected}\n" in make(kind, "pay")
    module = expected.removeprefix("src/").removesuffix(".py").replace("/", ".")
    assert f"from {module} import" in Path(f"tests/test_{Path(expected).name}").read_text()


def test_into_takes_a_package_or_a_new_folder():
    lay_out(files="shop/billing/__init__.py")
    assert "Wrote shop/billing/pay.py" in make("message", "pay", "--into", "shop.billing")
    assert "Wrote shop/new/__init__.py" in make("handler", "ship", "--into", "shop/new")


def test_config_names_the_project_from_another_folder(root, monkeypatch):
    lay_out()
    monkeypatch.chdir("shop")
    make("message", "pay", "--config", "../config/messenger.yaml")
    assert (root / "shop/pay.py").exists()
    assert (root / "tests/test_pay.py").exists()


def test_with_no_settings_it_writes_here_and_points_to_init():
    assert "messenger init" in make("handler", "pay")
    assert Path("pay_handler.py").exists()


@pytest.mark.parametrize(
    "typed", ["SendReceipt", "send_receipt", "send-receipt", "sendReceipt", "SEND_RECEIPT"]
)
def test_a_name_may_be_typed_in_any_style(typed):
    make("message", typed)
    assert "class SendReceipt(" in Path("send_receipt.py").read_text()


def test_an_acronym_is_one_word():
    make("message", "SendSMSCode")
    assert "class SendSMSCode(" in Path("send_sms_code.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *(([name], "Python name") for name in ("", "2fa", "class", "None", "../up", "a" * 300)),
        (["Email"], "shadow the module email"),
        (["Pydantic", "--into", "."], "shadow the module pydantic"),
        (["pay", "--into", "json"], "shadow the module json"),
        (["Message"], "hide a name"),
        (["TestOrder"], "taken for a test"),
        (["pay", "--into", "my-app"], "could not import"),
        (["pay", "--into", "shop.missing"], "could not import"),
        (["pay", "--into", ".."], "outside the project"),
        (["pay", "--config", "missing.yaml"], "Cannot read"),
    ],
)
def test_what_could_not_work_is_refused(arguments, expected):
    lay_out()
    assert expected in refusal("message", *arguments)


@pytest.mark.parametrize("existing", ["shop/pay.py", "tests/test_pay.py", "shop/pay/__init__.py"])
def test_nothing_is_written_if_one_file_exists(existing):
    lay_out(files=f"shop/__init__.py {existing}")
    assert "nothing was written" in refusal("message", "pay")


def test_a_failed_write_takes_back_the_others():
    lay_out(files="shop/__init__.py tests")
    assert "Cannot write tests/test_pay.py" in refusal("message", "pay", "--into", "shop/new")
