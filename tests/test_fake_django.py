"""A fake bus under Django's own test cases."""

import os
import subprocess
import sys

DJANGO_SETTINGS = """
SECRET_KEY = "test"
INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "messenger.contrib.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}
MESSENGER = {
    "name": "shop",
    "handlers": ["jobs"],
    "transports": {"async": "sqlite:///never-opened.db"},
    "routing": {"*": "async"},
}
"""

DJANGO_JOBS = """
from django.contrib.auth.models import Group
from messenger import Context, Message, handler
from messenger.contrib.django import Transactional

class Rename(Message):
    name: str

class Delete(Message):
    name: str

@handler(middleware=[Transactional()])
def rename(message: Rename, context: Context):
    assert Group.objects.filter(name=message.name).update(name="renamed")
    context.dispatch(Delete(name="renamed"))

@handler
def delete(message: Delete):
    Group.objects.get(name=message.name).delete()
"""

DJANGO_TESTS = """
from contextlib import suppress
from asgiref.sync import sync_to_async
from django.contrib.auth.models import Group
from django.db.transaction import atomic
from django.test import TestCase, TransactionTestCase
from jobs import Delete, Rename
from messenger.contrib.django import bus

@atomic
def view(name, fails=False, then=lambda: None):
    Group.objects.create(name=name)
    bus.dispatch(Rename(name=name))
    then()
    if fails:
        raise OSError

class Tests:
    def setUp(self):
        self.fake = self.enterContext(bus.fake())

    def test_commit_and_rollback(self):
        with suppress(OSError):
            view("lost", fails=True)
        view("kept", then=self.fake.assert_nothing_dispatched)
        with atomic(), suppress(OSError):
            view("lost", fails=True, then=lambda: self.fake.assert_dispatched(Rename, times=1))
        assert self.fake.dispatched() == [Rename(name="kept")]
        assert self.fake.drain().handled == 2
        assert not Group.objects.exists()

    def test_outside_atomic(self):
        bus.dispatch(Delete(name="now"))
        self.fake.assert_dispatched(Delete)

    async def test_async(self):
        await sync_to_async(view)("kept")
        self.fake.assert_dispatched(Rename, times=1)
        assert (await sync_to_async(self.fake.drain)()).handled == 2

class Wrapped(Tests, TestCase):
    def test_captured(self):
        with self.captureOnCommitCallbacks(execute=True):
            view("kept")
        self.fake.assert_dispatched(Rename, times=1)

class Real(Tests, TransactionTestCase): ...
"""


def test_djangos_test_cases_see_and_drain_what_atomic_has_committed(tmp_path):
    for name, source in (
        ("settings", DJANGO_SETTINGS),
        ("jobs", DJANGO_JOBS),
        ("tests", DJANGO_TESTS),
    ):
        (tmp_path / f"{name}.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "-m", "django", "test"],
        cwd=tmp_path,
        env={**os.environ, "DJANGO_SETTINGS_MODULE": "settings"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0 and "Ran 7 tests" in done.stderr, done.stderr
    assert not (tmp_path / "never-opened.db").exists()
