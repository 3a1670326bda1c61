"""The manual's samples run, its links lead somewhere, and it names all that is public."""

import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import typer.main
import yaml

import messenger
from messenger import Bus, RetryStrategy, cli
from messenger.settings import features, models
from messenger.transport import TransportOptions
from support import manual_stand_ins as stand_ins
from support.manual import (
    PAGES,
    REPOSITORY,
    blocks_of,
    links_in,
    sections_of,
    text_of,
    words_in_code,
)
from support.rabbit import delete_topology

QUICKSTART = "docs/quickstart.md"

# The samples that do not run here, each by its page and some of its text.
NOT_RUN = {
    ("docs/architecture.md", "flowchart"): "a diagram",
    ("docs/deployment.md", "[Service]"): "systemd's",
    ("docs/deployment.md", "[program:"): "Supervisor's",
    ("docs/deployment.md", "apiVersion:"): "Kubernetes's",
    ("docs/microservices.md", "# In PHP"): "Symfony's; test_symfony.py runs its like",
    ("docs/rabbitmq.md", "[{rabbit"): "RabbitMQ's; the tests' private broker has it",
    ("docs/transactions.md", "DELETE FROM"): "for a database's own client",
    ("docs/wire-format.md", "import pika"): "test_serializers.py runs it on a broker",
    ("docs/wire-format.md", "import redis"): "test_serializers.py runs it on a broker",
}
# The steps of the README that need a package index, or this very suite.
OUTSIDE_STEPS = ("pip ", "git ", "make ")

ALL_BLOCKS = [block for page in PAGES for block in blocks_of(page)]
BLOCKS = [
    block
    for block in ALL_BLOCKS
    if not any(block.page == page and text in block.code for page, text in NOT_RUN)
]
COMMANDS = {
    name: typer.main.get_command(cli._app_for(name)).commands[name] for name in cli.COMMANDS
}


def blocks_in(*languages):
    return [block for block in BLOCKS if block.language in languages]


def test_every_sample_is_of_a_kind_that_is_checked_or_is_listed():
    checked = blocks_in("python", "yaml", "toml", "sh", "console", "", "text")
    assert [str(block) for block in BLOCKS if block not in checked] == []
    assert len(ALL_BLOCKS) - len(BLOCKS) == len(NOT_RUN)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """The folder of the application that the samples speak of."""
    for name, text in stand_ins.FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, value in stand_ins.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)

    def take_modules():
        names = [name for name in sys.modules if name.split(".")[0] in ("shop", "stock")]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_modules()
    yield tmp_path
    take_modules()
    sys.modules.update(earlier)


def run(command, folder, **variables):
    """Gives all that it prints."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MESSENGER_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", command],
        cwd=folder,
        env=environment | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=90,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


@pytest.mark.parametrize("page", sorted({b.page for b in blocks_in("python")} - {QUICKSTART}))
def test_a_pages_python_runs(page, shop):
    before, after = stand_ins.AROUND.get(page, stand_ins.PLAIN)
    samples = "\n".join(block.code for block in blocks_in("python") if block.page == page)
    samples = re.sub(r"(?m)^(\w+ = )?await (.*\))", r"\1asyncio.run(\2)", samples)
    parts = f"REPOSITORY = {str(REPOSITORY)!r}", stand_ins.IMPORTS, before, samples, after
    (shop / "page.py").write_text("\n".join([*parts, stand_ins.CHECK_HANDLERS]))
    run("python -c 'import page'", shop, **stand_ins.ENVIRONMENT)


def as_settings_file(code):
    """A sample may show only some top-level keys, some transports, or one transport's keys."""
    keys = yaml.safe_load(code).keys()
    if not keys & models.Settings.model_fields.keys():
        if keys & models.TransportSettings.model_fields.keys():
            code = "async:\n" + textwrap.indent(f"dsn: in-memory://\n{code}", "  ")
        code = "transports:\n" + textwrap.indent(code, "  ")
    assumed = {
        "name": "shop",
        "transports": {"async": "in-memory://"},
        "outbox": "sqlite:///shop.db",
    }
    assumed["messages"] = ["shop.messages"]
    return code + yaml.safe_dump(
        {k: v for k, v in assumed.items() if k not in yaml.safe_load(code)}
    )


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_a_sample_of_settings_loads(block, shop):
    (shop / "sample.yaml").write_text(as_settings_file(block.code))
    with Bus.from_yaml("sample.yaml") as bus:
        bus.check()


@pytest.mark.parametrize("block", blocks_in("toml"), ids=str)
def test_a_sample_of_toml_parses(block):
    assert tomllib.loads(block.code)


def command_lines():
    for block in blocks_in("sh", "console"):
        for line in re.findall(r"(?m)^(?:\$ )?(?:python manage\.py )?messenger (.*)", block.code):
            yield pytest.param(re.split(" [<>|] ", line)[0], id=str(block))


@pytest.mark.parametrize("line", list(command_lines()))
def test_a_sample_command_is_one_that_the_cli_takes(line):
    name, *arguments = shlex.split(line, comments=True)
    command = COMMANDS[name]
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("messenger", arguments)


def test_the_readmes_shell_steps_reach_a_handled_message(tmp_path):
    lines = "".join(b.code for b in blocks_in("sh") if b.page == "README.md").splitlines()
    steps = "\n".join(line for line in lines if not line.startswith(OUTSIDE_STEPS))
    assert "\nHello, world!\n" in run(steps, tmp_path)


@pytest.mark.timeout(300)
def test_the_quickstart_does_what_it_shows(tmp_path, app_name, amqp_url, request):
    (folder := tmp_path / app_name).mkdir()
    request.addfinalizer(lambda: delete_topology(amqp_url, amqp_url, app_name, [("async", {})]))
    variables = {}
    for block in blocks_of(QUICKSTART):
        if block.language == "python":
            (folder / re.match(r"# (\S+\.py)\n", block.code)[1]).write_text(block.code)
            continue
        for step in re.split(r"(?m)^\$ ", block.code)[1:]:
            command, *shown = step.splitlines()
            if exported := re.fullmatch(r"export (\w+)=amqp://\S+", command):
                variables[exported[1]] = amqp_url
                continue
            output = run(command, folder, **variables)
            for line in shown:
                pattern = ".*".join(map(re.escape, " ".join(line.split()).split("…")))
                lines = (" ".join(each.split()) for each in output.splitlines())
                assert any(re.fullmatch(pattern, each) for each in lines), f"{line}\n{output}"
    assert variables


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md", "CHANGELOG.md"])
def test_a_pages_links_lead_somewhere(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links_in(text_of(page), page)
        if not file.exists() or (anchor and anchor not in sections_of(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {file for file, _ in links_in(text_of("docs/README.md"), "docs/README.md")}
    assert {page.name for page in REPOSITORY.glob("docs/*.md") if page not in listed} == {
        "README.md"
    }


@pytest.mark.parametrize(
    "module",
    [
        "messenger",
        "messenger.contrib.django",
        "messenger.contrib.sqlalchemy",
        "messenger.dashboard",
        "messenger.mail",
        "messenger.middleware",
        "messenger.serializers",
        "messenger.testing",
    ],
)
def test_the_api_page_has_every_public_name(module):
    names = set(import_module(module).__all__)
    assert names - words_in_code(text_of("docs/api.md")) == set()


def test_the_api_page_has_every_call_of_the_bus():
    names = {name for name in vars(Bus) if not name.startswith("_")}
    names -= {f"a{name}" for name in names}
    assert names - set(re.findall(r"`[Bb]us\.(\w+)", text_of("docs/api.md"))) == set()


def test_the_api_page_shows_only_parameters_that_exist():
    owners = [messenger, *map(import_module, ("messenger.middleware", "messenger.mail"))]
    known = {name: getattr(owner, name) for owner in owners for name in owner.__all__}
    known |= {f"bus.{name}": getattr(Bus, name) for name in vars(Bus)}
    calls = re.findall(r"`([\w.]+)\(([^`]*=[^`]*)\)`", text_of("docs/api.md"))
    calls = [(known[name], arguments) for name, arguments in calls if name in known]
    assert len(calls) > 20
    for call, arguments in calls:
        parameters = getattr(call, "model_fields", None) or inspect.signature(call).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= set(parameters), call


def commands(group=COMMANDS, path=()):
    for name, each in group.items():
        if hasattr(each, "commands"):
            yield from commands(each.commands, (*path, name))
        else:
            yield pytest.param(" ".join((*path, name)), each, id=" ".join((*path, name)))


@pytest.mark.parametrize(("name", "command"), list(commands()))
def test_a_command_has_a_row_that_gives_or_links_to_its_options(name, command):
    page = "docs/commands.md"
    opening = sections_of(page)["commands"]
    [row] = re.findall(rf"(?m)^\|[^|]*`{name}[ `].*", opening)
    linked = (
        sections_of(file)[anchor] if anchor else text_of(file)
        for file, anchor in links_in(row, page)
    )
    said = words_in_code("\n".join([opening.partition("|")[0], row, *linked]))
    options = {
        parameter.opts[0]
        for parameter in command.params
        if parameter.param_type_name == "option" and not parameter.hidden
    }
    assert options - said == set()


@pytest.mark.parametrize(
    ("model", "page"),
    [
        (models.Settings, "configuration"),
        (models.TransportSettings, "configuration"),
        (models.BusSettings, "configuration"),
        (models.DefaultMiddleware, "configuration"),
        (features.RateLimitSettings, "configuration"),
        (TransportOptions, "configuration"),
        (RetryStrategy, "failures"),
        (features.ScheduleSettings, "schedules"),
    ],
)
def test_every_key_of_the_settings_is_documented(model, page):
    assert model.model_fields.keys() - words_in_code(text_of(f"docs/{page}.md")) == set()


@pytest.mark.parametrize(
    ("module", "model", "pages"),
    [
        ("amqp.options", "AmqpOptions", "rabbitmq"),
        ("amqp.options", "ExchangeOptions", "rabbitmq"),
        ("redis.options", "RedisOptions", "redis"),
        ("sql.transport", "SqlOptions", "sqlite"),
        ("sql.postgres", "PostgresOptions", "sqlite postgresql"),
        ("sql.mysql", "MysqlOptions", "sqlite mysql"),
        ("bridge.sqs_client", "SqsOptions", "sqs"),
        ("bridge.generic", "KombuOptions", "sqs"),
        ("beanstalkd", "BeanstalkdOptions", "beanstalkd"),
    ],
)
def test_every_option_of_a_broker_is_on_its_page(module, model, pages):
    keys = getattr(import_module(f"messenger_transports.{module}"), model).model_fields.keys()
    said = words_in_code("".join(text_of(f"docs/{page}.md") for page in pages.split()))
    said |= {word.replace("-", "_") for word in said}
    assert keys - TransportOptions.model_fields.keys() - said == set()
