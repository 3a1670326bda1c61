"""The YAML file: as people write it, and what they are told when it is wrong."""

import json
import subprocess
import sys
import time
import traceback
from pathlib import Path
from urllib.parse import quote

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from messenger import Bus, ConfigurationError
from messenger.dsn import Dsn
from messenger.settings.json_schema import json_schema
from messenger.transport import TransportConfig
from messenger.units import parse_duration
from messenger_transports.amqp.options import AmqpOptions, Server
from support.jobs import Job

REPOSITORY = Path(__file__).parents[1]

CLEAN = """\
name: shop
handlers: [support.jobs]
transports:
  async:
    dsn: sqlite:///var/queue.db
    retry_strategy:
      max_retries: 5
      delay: 2s
routing:
  support.jobs.Job: async
"""

SYMFONY = """\
name: shop
framework:
    messenger:
        default_bus: command.bus
        failure_transport: failed
        reset_on_message: true
        buses:
            command.bus:
                middleware: [validation]
            event.bus:
                default_middleware:
                    enabled: true
                    allow_no_handlers: true
            query.bus: ~
            other.bus: []
        transports:
            async:
                dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
                options:
                    confirm_timeout: 5
                    exchange: {name: orders, type: direct, default_publish_routing_key: normal}
                    queues:
                        orders_normal: {binding_keys: [normal]}
                retry_strategy:
                    max_retries: '%env(int:RETRIES)%'
                    delay: 1500
                    multiplier: 3
                    max_delay: 0
            failed: 'sqlite:///var/queue.db?queue_name=failed'
            sync: 'sync://'
        routing:
            'support.jobs.Job': async
            '*': [sync]
when@test:
    framework:
        messenger:
            transports:
                async: 'in-memory://'
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("MESSENGER_ENV", "APP_ENV", "MESSENGER_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(text, file="messenger.yaml"):
        path = tmp_path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Bus.from_yaml(path)

    return load


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n# Réglages\n\n" + CLEAN.replace("\n", "  # note\n\n"),
        CLEAN.replace(": 5", ': "5"').replace("2s", "2000 ms"),
        CLEAN.replace("[support.jobs]", "support.jobs"),
        CLEAN + "middleware:\nbuses:\n",
        "x-retry: &retry {max_retries: 5, delay: 9s}\n"
        + CLEAN.replace("max_retries: 5", "<<: *retry"),
        CLEAN.replace("queue.db", "${UNSET_FOR_TEST:-queue.db}"),
        CLEAN + "when@prod:\n  name: ${UNSET_FOR_TEST}\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, variant):
    assert load(variant).application.settings == load(CLEAN).application.settings


@pytest.mark.parametrize(
    ("old", "new", "line", "complaint"),
    [
        ("transports:", "transport:", 3, "Did you mean 'transports'?"),
        ("max_retries:", "max_retry:", 7, "Did you mean 'max_retries'?"),
        ("delay: 2s", "delay: 2", 8, "needs a unit: write 2s or 2ms"),
        ("delay: 2s", "delay: soon", 8, "not a duration"),
        ("delay: 2s", "max_retries: 2", 8, "repeated from line 7"),
        ("max_retries: 5", "max_retries: -1", 7, "greater than or equal to 0"),
        ("max_retries: 5", "service: os.getcwd", 6, "`service` decides alone"),
        ("Job: async", "Job: asinc", 10, "Did you mean 'async'?"),
        ("Job: async", "Job:", 10, "at least one transport"),
        ("jobs.Job:", "jobs.Jbo:", 10, "Did you mean 'support.jobs.Job'?"),
        ("support.jobs.Job:", "nothing.*:", 10, "no module 'nothing'"),
        ("support.jobs.Job:", "support.jo*:", 10, "a wildcard is"),
        ("support.jobs.Job:", "support.jobs:", 10, "write support.jobs.*"),
        ("support.jobs.Job:", "*:", 10, "as in '*'"),
        ("[support.jobs]", "[support.job]", 2, "Did you mean 'jobs'?"),
        ("sqlite:///var/queue.db", "${UNSET_FOR_TEST}", 5, "UNSET_FOR_TEST is not set"),
        ("sqlite:///var/queue.db", "%env(DSN)%", 5, "Quote a value that starts with %"),
        ("sqlite:///", "sqlight:///", 5, "Did you mean 'sqlite'?"),
        ("sqlite:///", "sqlite://", 5, "sqlite:///relative"),
        ("sqlite:///var/queue.db", "localhost", 5, "not a DSN"),
        ("queue.db", "queue.db\n    options: {leese: 5s}", 6, "Did you mean 'lease'?"),
        ("queue.db", "queue.db?table_name=a;drop", 4, "table_name"),
        ("sqlite:///var/queue.db", "amqp://u:hunter2/x@host", 5, "Percent-encode"),
        ("sqlite:///var/queue.db", "amqp://u:12#hunter2@host:port", 5, "Percent-encode"),
        ("sqlite:///var/queue.db", "amqp://u:hunter2@host: 5672", 5, "not valid YAML"),
        ("sqlite:///var/queue.db", "amqp://u:hunter2@host?cacert=ca.pem", 4, "amqps://"),
        ("name: shop", "name: ${A:-${B}}", 1, "not nested"),
        ("sqlite:///var/queue.db", "amqp:///u:hunter2@host", 5, "an @ after its host"),
        ("routing:", "failure_transport: amqp://u:hunter2@host\nrouting:", 9, "no transport"),
        ("routing:", "stop_worker_on_signals: [KILL]\nrouting:", 9, "can be caught"),
        ("routing:", "middleware: [{builtins.int: [x]}]\nrouting:", 9, "raised ValueError"),
        ("max_retries: 5\n      delay: 2s", "service: os.sep", 7, "(envelope, error)"),
        ("name: shop", "name:\u00a0shop", 1, "no-break space"),
        ("  async:", "\tasync:", 4, "spaces, not tabs"),
        ("name: shop", "name: !!python/object/apply:os.getcwd []", 1, "name"),
        ("routing:", "failure_transport: failed\nrouting:", 9, "no transport 'failed'"),
        ("routing:", "buses: {a: ~, b: ~}\nrouting:", 9, "`default_bus`"),
        ("routing:", "middleware: [os.getcwd]\nrouting:", 9, "is not a middleware"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(load, old, new, line, complaint):
    with pytest.raises(ConfigurationError) as raised:
        load(CLEAN.replace(old, new))
    assert f"messenger.yaml, line {line}: " in str(raised.value)
    assert complaint in str(raised.value)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_server_needs_the_applications_name(load):
    with pytest.raises(ConfigurationError, match="add a top-level `name`"):
        load("transports: {async: 'amqp://localhost'}")


@pytest.mark.parametrize(
    "hostile",
    [
        "a: " + "[" * 200_000,
        "#" * 2_000_000,
        "x-a: &a [*a]",
        "x-0: &0 [x, x]\n"
        + "".join(f"x-{n + 1}: &{n + 1} [*{n}, *{n}, *{n}]\n" for n in range(25)),
    ],
    ids=["deep", "large", "circular", "exploding"],
)
def test_a_file_past_the_limits_is_refused_quickly(load, hostile):
    started = time.monotonic()
    with pytest.raises(ConfigurationError, match="over"):
        load(hostile)
    assert time.monotonic() - started < 5


def test_a_symfony_file_keeps_its_meaning(load, monkeypatch):
    monkeypatch.setenv("MESSENGER_TRANSPORT_DSN", "amqp://guest:guest@localhost:5672/%2f/messages")
    monkeypatch.setenv("RETRIES", "2")
    application = load(SYMFONY).application
    assert application.code.retry_strategies["async"].explain() == "after 1.5s, 4.5s"
    assert {name: link.queues for name, link in application.links.items()} == {
        "async": ("orders_normal",),
        "failed": ("failed",),
    }
    monkeypatch.setenv("APP_ENV", "test")
    monkeypatch.delenv("MESSENGER_TRANSPORT_DSN")
    bus = load(SYMFONY)
    bus.named("event.bus").dispatch(Job())
    assert (bus.name, bus.stats("async")["async"].ready) == ("command.bus", 1)
    assert bus.application.code.retry_strategies["async"].delay == 1.5


def test_paths_and_dotenv_start_at_the_project_root(load, tmp_path, monkeypatch):
    root = tmp_path / "my shop"
    root.mkdir()
    (root / ".env").write_text("\ufeffFILE='from-file.db'\r\nWHERE=from-file/${FILE}\r\n")
    monkeypatch.setenv("FILE", "real: [text].db")
    monkeypatch.chdir("/")
    with load(CLEAN.replace("var/queue.db", "${WHERE}"), "my shop/config/messenger.yaml") as bus:
        bus.dispatch(Job())
    assert (root / "from-file" / "real: [text].db").is_file()


@pytest.mark.parametrize("first_import", ["shop.bus", "shop.jobs.mail"])
def test_handlers_may_import_the_bus_that_finds_them(tmp_path, first_import):
    files = {
        "messenger.yaml": "handlers: [shop]\nmiddleware: [{shop.tags.Tag: [mine]}]",
        "shop/__init__.py": "",
        "shop/bus.py": "from messenger import Bus\nbus = Bus.from_yaml()",
        "shop/tags.py": (
            "class Tag:\n"
            "    def __init__(self, text): self.text = text\n"
            "    async def __call__(self, envelope, call_next):\n"
            "        print(self.text)\n"
            "        return await call_next(envelope)"
        ),
        "shop/test_never_imported.py": "raise SystemExit(9)",
        "shop/jobs/__init__.py": "from shop.jobs.mail import *",
        "shop/jobs/mail.py": (
            "from messenger import Message, handler\nfrom shop.bus import bus\n"
            "class Mail(Message): ...\n"
            "@handler\ndef send(message: Mail): print('sent')"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"import {first_import}; from shop.jobs.mail import *; bus.dispatch(Mail())"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"mine\nsent\n"


def test_a_message_defined_in_a_script_reaches_its_worker(project, sqlite_dsn):
    project.file.write_text(
        f"handlers: app\ntransports: {{t: '{sqlite_dsn}'}}\nrouting: {{app.Hi: t}}"
    )
    (project.root / "app.py").write_text(
        "from messenger import Bus, Message, handler\n"
        "bus = Bus.from_yaml()\n"
        "class Hi(Message): ...\n"
        "@handler\ndef greet(message: Hi): print('hi')\n"
        "if __name__ == '__main__':\n    bus.handle(Hi())\n    bus.dispatch(Hi())"
    )
    assert subprocess.check_output([sys.executable, "app.py"], cwd=project.root) == b"hi\n"
    assert project.run("consume", "--stop-when-empty").stdout == "hi\n"


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("amqp://host", ("host:5672", "/", "guest")),
        ("amqp://host/", ("host:5672", "/", "guest")),
        ("amqp://u:p@host//", ("host:5672", "/", "p")),
        (" amqp://u:p%40%2F@host:1/%2f/messages\n", ("host:1", "/", "p@/")),
        ("amqp://u:p@ss@host/my%20vhost/", ("host:5672", "my vhost", "p@ss")),
        ("AMQPS://[::1]", ("[::1]:5671", "/", "guest")),
        ("amqp://?host=h&vhost=v&password=p", ("h:5672", "v", "p")),
    ],
)
def test_both_communities_dsn_spellings_work(dsn, expected):
    config = TransportConfig("t", Dsn.parse(dsn), "app")
    [server] = Server.all_of(config, config.parse(AmqpOptions))
    assert (server.address, server.vhost, server.password) == expected


@given(st.text(min_size=1))
def test_any_encoded_password_is_read_back_and_never_printed(password):
    dsn = Dsn.parse(f"amqp://user:{quote(password, safe='')}@host/v")
    assert (dsn.password, str(dsn)) == (password, "amqp://user:***@host/v")
    assert "password" not in repr(dsn)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 9999))
def test_the_parts_of_a_duration_add_up(hours, minutes, milliseconds):
    parsed = parse_duration(f"{hours}h {minutes}m{milliseconds}ms")
    assert parsed == pytest.approx(hours * 3600 + minutes * 60 + milliseconds / 1000)


def test_the_published_schema_is_current_and_tells_good_files_from_bad():
    schema = json.loads((REPOSITORY / "config/messenger.schema.json").read_text())
    assert schema == json_schema(), "run `make schema`"
    for text in (CLEAN, SYMFONY, (REPOSITORY / "config/messenger.yaml").read_text()):
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(CLEAN.replace("max_retries", "max_retry")), schema)
