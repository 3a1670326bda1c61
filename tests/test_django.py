"""The Django app. Django's settings are global, so it runs in processes of its own."""

import json
import re
import signal
from pathlib import Path

import pytest
from yarl import URL

from support.backends import run_sql
from support.site import Site

LAB = Path(__file__).with_name("django_lab")
MESSENGER = ("manage.py", "messenger")
NOTES = "from lab.models import Note; print(*Note.objects.values_list('text', flat=True))"


@pytest.fixture
def lab(tmp_path):
    with Site(LAB, tmp_path) as site:
        yield site


@pytest.fixture(params=["sqlite", "postgres"])
def any_lab(request, tmp_path, app_name, server_url):
    if request.param == "sqlite":
        yield request.getfixturevalue("lab")
        return
    url = URL(server := server_url("postgres"))
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": app_name,
        **{"HOST": url.host, "PORT": url.port, "USER": url.user, "PASSWORD": url.password},
    }
    run_sql(server, f"CREATE DATABASE {app_name}")
    with Site(LAB, tmp_path, LAB_DATABASE=json.dumps(database)) as site:
        yield site
    for name in (app_name, f"test_{app_name}"):
        run_sql(server, f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


def shell(site, source, **options):
    return site.run("manage.py", "shell", "-v0", "-c", source, **options).strip()


def with_settings(site, *arguments, code=0, **settings):
    return site.run("manage.py", *arguments, code=code, LAB_SETTINGS=json.dumps(settings))


def test_the_cases_that_run_inside_django_all_pass(any_lab):
    output = any_lab.run("manage.py", "test", "lab.cases", "--noinput")
    assert f"Ran {(LAB / 'lab/cases.py').read_text().count('def test_')} tests" in output


def test_a_producer_killed_just_after_its_commit_loses_nothing(any_lab):
    any_lab.run("manage.py", "migrate", "--run-syncdb")
    producer = """
import os
from django.db.transaction import atomic
from lab.handlers import Write, bus
with atomic():
    bus.dispatch(Write(text="committed"))
with atomic():
    bus.dispatch(Write(text="uncommitted"))
    os.kill(os.getpid(), 9)
"""
    shell(any_lab, producer, code=-signal.SIGKILL)
    log = any_lab.run(*MESSENGER, "consume", "--processes", "2", "--stop-when-empty")
    assert len(re.findall("Started the worker process", log)) == 2
    assert shell(any_lab, NOTES) == "committed"


def test_the_command_takes_its_own_options_and_djangos(lab):
    assert "manage.py messenger [OPTIONS] COMMAND" in lab.run("manage.py", "help", "messenger")
    assert "manage.py migrate" in lab.run(*MESSENGER, "stats", code=1)
    assert 'CREATE TABLE "messenger_outbox"' in lab.run(*MESSENGER, "setup", "--sql")
    lab.run(*MESSENGER, "setup")
    lab.run(*MESSENGER, "dispatch", "lab.queued.write", '{"text": "a"}', "--settings", "settings")
    stats = json.loads(lab.run(*MESSENGER, "stats", "--json"))
    assert (stats["async"]["ready"], stats["outbox"]["ready"]) == (1, 0)
    lab.run(*MESSENGER, "make", "message", "Refund", "--into", "lab")
    assert 'name="lab.refund"' in (lab.root / "lab/refund.py").read_text()


def test_the_setting_may_be_the_path_of_a_file(lab):
    (lab.root / "bus.yaml").write_text(
        "outbox: other\ntransports: {jobs: 'in-memory://'}\nrouting: {lab.later: jobs}"
    )
    report = json.loads(with_settings(lab, "messenger", "debug", "--json", MESSENGER="bus.yaml"))
    assert report["messages"]["lab.later"]["transports"] == ["jobs"]
    with_settings(lab, "messenger", "setup", MESSENGER="bus.yaml")
    assert b"messenger_outbox" in (lab.root / "other.db").read_bytes()


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, "Set MESSENGER"),
        ({"transprots": {}}, "Did you mean 'transports'"),
        ({"outbox": "postgresql://me:secret@db/shop"}, "one of DATABASES: 'default', 'other'"),
        ({"transports": {"a": "sync://"}, "routing": {"lab.latr": "a"}}, "E001.*'lab.later'"),
    ],
)
def test_a_mistake_in_the_setting_fails_the_system_check(lab, setting, expected):
    output = with_settings(lab, "check", code=1, MESSENGER=setting)
    assert re.search(expected, output)
    assert "secret" not in output


def test_the_system_check_warns_of_locks_and_of_email_that_would_not_be_queued(lab):
    (lab.root / "lab/handlers.py").write_text("Write = None")
    output = with_settings(
        lab,
        "check",
        MESSENGER={},
        MAILERS={"default": {"BACKEND": "messenger.contrib.django.mail.EmailBackend"}},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "a.db"}},
    )
    assert sorted(re.findall(r"messenger\.(W\d+)", output)) == ["W001", "W002", "W003"]
