"""What a newcomer gets wrong. Each error says what to do next, and no message is lost."""

import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass

import pytest

from messenger import (
    Batch,
    Bus,
    Chain,
    ConfigurationError,
    Context,
    Event,
    InvalidMessage,
    Message,
    MessageEvent,
    Release,
    WorkerStarted,
    handler,
)
from messenger.middleware import WithoutOverlapping

NO_RETRY = {"max_retries": 0}


class Hello(Message, name="mistakes.hello"):
    name: str


class Tree(Message, name="mistakes.tree"):
    branches: list


@dataclass
class Plain:
    number: int


HELLO = Hello(name="Ada")


@handler
def greet(message: Hello): ...


async def save(): ...


def parked_error(bus):
    assert bus.consume(stop_when_empty=True).handled == 0
    [parked] = bus.failed.show()
    return parked.error


def script(project, name):
    command = [sys.executable, name]
    options = {"cwd": project.root, "env": project.environment, "timeout": 60}
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Hello("Ada"), "by name: Hello(name=...)"),
        (lambda: greet.delay(HELLO), "Dispatch the message that it takes"),
        (lambda: greet.apply_async([HELLO]), "Dispatch the message that it takes"),
        (lambda: handler(Plain), "keyword arguments only"),
        (lambda: handler(on_failure=HELLO), "takes a function"),
        (lambda: handler(priority="high"), "priority is a number"),
        (lambda: Bus("config/messenger.yaml"), "Bus.from_yaml('config/messenger.yaml')"),
        (lambda: Bus(["shop/handlers.py"]), "not a file's: shop.handlers"),
        (lambda: Bus(transports={"t": "sync://"}, routing={greet: "t"}), "Name its class"),
        (lambda: Bus(rate_limits={"carrier": "5/s"}), "keys among limit, per"),
        (lambda: Bus(rate_limits={"carrier": {"limit": 5}}), "per: this key is required"),
        (lambda: Bus(name="café"), "Use up to 64 of a-z"),
        (lambda: Chain(HELLO, HELLO), "write Chain([a, b])"),
        (lambda: Batch(HELLO, HELLO), "write Batch([a, b])"),
        (lambda: Bus([greet]).dispatch(Batch([HELLO], then=greet)), "the message that it takes"),
        (lambda: Bus([greet]).dispatch([HELLO, HELLO]), "dispatch_many"),
        (lambda: Bus([greet]).dispatch(HELLO, dealy=5), "Did you mean 'delay'?"),
    ],
)
def test_a_mistake_in_python_says_what_to_do(mistake, advice):
    with pytest.raises((ConfigurationError, InvalidMessage, TypeError)) as raised:
        mistake()
    assert advice in str(raised.value)


def test_a_lone_handler_or_middleware_stands_for_a_list_of_one():
    @handler(middleware=WithoutOverlapping("{name}"))
    def answer(message: Hello):
        return message.name

    assert Bus(answer).handle(HELLO) == "Ada"


async def forgets_its_own_call(message: Hello):
    save()


async def forgets_to_await_the_bus(message: Hello, bus: Bus):
    bus.adispatch(message)


def blocks_yet_calls_a_twin(message: Hello, bus: Bus):
    bus.adispatch(message)


async def forgets_a_librarys_call(message: Hello):
    asyncio.sleep(1)


async def awaits_a_follow_on(message: Hello, context: Context):
    await context.dispatch(message)


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (forgets_its_own_call, "save(...) is never awaited"),
        (forgets_to_await_the_bus, "bus.adispatch(...) is never awaited"),
        (blocks_yet_calls_a_twin, "make blocks_yet_calls_a_twin `async def`"),
        (forgets_a_librarys_call, "Put `await` before it"),
        (awaits_a_follow_on, "Remove `await`"),
    ],
)
def test_a_wrong_await_in_a_handler_stops_start_up_and_names_its_line(function, advice):
    with pytest.raises(ConfigurationError) as raised:
        Bus([handler(function)])
    assert advice in str(raised.value)
    assert f"{__file__}, line {function.__code__.co_firstlineno + 1})" in str(raised.value)


def test_a_forgotten_await_is_found_in_a_subscriber_and_in_a_middleware():
    class Subscriber:
        async def store(self): ...

        @handler
        async def on_hello(self, message: Hello):
            self.store()

    async def audit(envelope, call_next):
        call_next(envelope)

    with pytest.raises(ConfigurationError, match=r"self.store\(...\) is never awaited"):
        Bus([Subscriber])
    with pytest.raises(ConfigurationError, match=r"call_next\(...\) is never awaited"):
        Bus([greet], middleware=[audit])


def test_calls_that_only_look_unawaited_are_left_alone():
    @handler
    async def careful(message: Hello):
        await asyncio.gather(save(), save())
        asyncio.get_running_loop().create_task(save()).cancel()
        for forgets_its_own_call in (list,):
            forgets_its_own_call()
        return "done"

    assert Bus([careful]).handle(HELLO) == "done"


async def returns_a_coroutine(message: Hello):
    return save()


def returns_a_signal(message: Hello):
    return Release(delay=5)


@pytest.mark.parametrize(
    ("function", "advice"),
    [(returns_a_coroutine, "Put `await` after `return`"), (returns_a_signal, "Raise it instead")],
)
def test_returning_what_had_to_be_awaited_or_raised_is_no_success(make_bus, function, advice):
    bus = make_bus(handler(function), retry=NO_RETRY)
    bus.dispatch(HELLO)
    assert advice in parked_error(bus)


@pytest.mark.parametrize("place", ["bus", "handler"])
def test_a_middleware_that_returns_call_next_unawaited_drops_no_message(make_bus, place):
    async def audit(envelope, call_next):
        return call_next(envelope) if envelope.received else await call_next(envelope)

    @handler(middleware=[audit] * (place == "handler"))
    def take(message: Hello): ...

    bus = make_bus(take, retry=NO_RETRY, middleware=[audit] * (place == "bus"))
    bus.dispatch(HELLO)
    assert "return await call_next(envelope)" in parked_error(bus)


def test_a_script_that_dispatches_and_ends_prints_nothing(project):
    project.run("init")
    (project.root / "send.py").write_text(
        "from hello import Hello\nfrom messenger import Bus\n"
        "bus = Bus.from_yaml()\nbus.dispatch(Hello(name='Ada'))\n"
    )
    done = script(project, "send.py")
    assert (done.returncode, done.stderr) == (0, "")


def test_a_dispatch_at_the_top_of_a_handlers_module_is_refused_rather_than_repeated(project):
    project.run("init")
    module = project.root / "hello.py"
    clean = module.read_text()
    module.write_text(
        f"{clean}import messenger\nmessenger.Bus.from_yaml().dispatch(Hello(name='A'))"
    )
    last_line = script(project, "hello.py").stderr.splitlines()[-1]
    assert 'under `if __name__ == "__main__":`' in last_line
    assert f"hello.py, line {clean.count(chr(10)) + 2})" in last_line
    module.write_text(clean)
    assert project.json("stats")["async"]["ready"] == 0


def test_a_message_whose_module_the_worker_lacks_is_parked_with_the_fix(make_bus):
    bus = make_bus(greet)
    bus.dispatch(Tree(branches=[]))
    assert "in a module under `handlers`" in parked_error(bus)


def test_commands_work_from_any_folder_or_say_where_the_settings_are(project):
    home = project.root / "my café"
    project.run("init", home)
    project.run("dispatch", "hello", '{"name": "Zoë"}', "--config", home / "config/messenger.yaml")
    project.root = home / "deep" / "er"
    project.root.mkdir(parents=True)
    assert f"but there is {home}/config/messenger.yaml" in project.error("consume")
    assert project.run("consume", "--stop-when-empty", "-c", "../..").stdout == "Hello, Zoë!\n"


def test_a_mistake_on_the_command_line_says_what_to_do(project):
    project.run("init")
    assert "`messenger consume`" in project.error("worker", "--loglevel", "info")
    assert """as in '{"name": "world"}'""" in project.error("dispatch", "hello", "name=x")


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ("b:\n    evry: 1h", "line 5: schedule.b.evry: unknown key 'evry'. Did you mean 'every'?"),
        ("b:\n    cron: 5m", "line 5: schedule.b.cron: '5m' is not a cron expression"),
        ("b: '0 * * * *'", "line 4: schedule.b: expected `key: value` lines here, with keys among"),
        ("message: b", "line 2: schedule: this is a list, so start each entry with a dash"),
    ],
)
def test_a_mistake_in_a_schedule_is_placed_once_under_its_name(tmp_path, entries, complaint):
    file = tmp_path / "messenger.yaml"
    good = "a: {message: support.jobs.Job, body: {number: 1}, every: 1h}"
    file.write_text(f"store: in-memory://\nschedule:\n  {good}\n  {entries}\n")
    with pytest.raises(ConfigurationError) as raised:
        Bus.from_yaml(file)
    assert str(raised.value).startswith(f"{file}, {complaint}")


def test_our_own_events_are_neither_listed_nor_read_from_the_wire(make_bus):
    heard = []

    @handler
    def listen(event: Event | MessageEvent | WorkerStarted):
        heard.append(getattr(event, "transports", None))

    class Forged(Message, name="messenger.events.WorkerStarted"):
        transports: list[str]

    bus = make_bus(listen)
    assert bus.application.code.catalog.names == []
    bus.dispatch(Forged(transports=["forged"]))
    assert "knows no message" in parked_error(bus)
    assert ("async",) in heard
    assert ("forged",) not in heard


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(("depth", "complaint"), [(220, "200 levels"), (5000, "depth")])
def test_a_body_nested_too_deeply_is_refused_at_dispatch(make_bus, depth, complaint):
    bus = make_bus()
    bus.dispatch(Tree(branches=nested(190)))
    with pytest.raises(InvalidMessage, match=complaint):
        bus.dispatch(Tree(branches=nested(depth)))


def test_a_worker_quickly_parks_a_body_nested_too_deeply(make_bus, sqlite_dsn):
    @handler
    def climb(message: Tree): ...

    bus = make_bus(climb, dsn=sqlite_dsn)
    bus.dispatch(Tree(branches=[]))
    body = b'{"branches":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}"
    with closing(sqlite3.connect(sqlite_dsn.removeprefix("sqlite:///"))) as database, database:
        database.execute("UPDATE messenger_queue SET body = ?", [body])
    started = time.process_time()
    assert "200 levels" in parked_error(bus)
    assert time.process_time() - started < 3


def test_an_option_before_the_command_is_told_where_to_go(project):
    assert "Options follow the command" in project.error("--config", "messenger.yaml", "stats")


@pytest.mark.parametrize("mode", ["REQUIRED", "verify_identity"])
def test_mysql_takes_ssl_mode_and_refuses_one_that_would_ignore_its_certificate(mode, tmp_path):
    (tmp_path / "ca.pem").touch()
    dsn = f"mysql://127.0.0.1/shop?ssl-ca={tmp_path}/ca.pem&ssl-mode="
    Bus(name="shop", transports={"async": dsn + mode}, store=dsn + mode, outbox=dsn + mode)
    with pytest.raises(ConfigurationError, match="drop ssl-mode=DISABLED"):
        Bus(name="shop", transports={"async": dsn + "DISABLED"})
