import json
import logging
import time
from contextlib import contextmanager, suppress
from io import StringIO
from unittest import mock

from asgiref.sync import async_to_sync
from django.core import mail
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.db.transaction import atomic
from django.test import TestCase, TransactionTestCase, override_settings

from lab.handlers import AsyncInline, AsyncWrite, Cut, Inline, Later, Stumble, Write, used
from lab.models import Note
from messenger import Batch, Chain, InvalidMessage, Status, TransportUnavailable
from messenger.contrib.django import bus
from messenger.contrib.django.models import OutboxRow
from messenger.contrib.wsgi import DeferredMiddleware

logging.disable(logging.CRITICAL)


@contextmanager
def rolled_back(using=None):
    with suppress(ZeroDivisionError), atomic(using):
        yield
        raise ZeroDivisionError


def notes():
    return list(Note.objects.order_by("id").values_list("text", flat=True))


def work():
    bus.consume(stop_when_empty=True, time_limit=60, concurrency=1)
    return notes()


def queued():
    return bus.stats("async")["async"].ready


def is_closed(raw):
    try:
        raw.cursor().execute("SELECT 1")
    except Exception:
        return True
    return False


class Case(TransactionTestCase):
    databases = "__all__"

    def setUp(self):
        bus.purge("async")
        bus.failed.remove(all=True)
        used.clear()

    def tearDown(self):
        """What a worker's thread has kept would stop Django from dropping the database."""
        for raw in used:
            if raw is not connection.connection:
                raw.close()


class Transactions(Case):
    def test_outside_a_transaction_a_message_is_sent_at_once(self):
        assert bus.dispatch(Write(text="a")).status is Status.SENT
        assert (queued(), OutboxRow.objects.count()) == (1, 0)

    def test_nothing_is_visible_before_the_outermost_commit(self):
        with atomic():
            with atomic():
                assert bus.dispatch(Write(text="a")).status is Status.AWAITING_COMMIT
            assert work() == []
        assert work() == ["a"]
        assert OutboxRow.objects.count() == 0

    def test_a_rollback_drops_just_its_own_messages(self):
        with rolled_back(), atomic():
            bus.dispatch(Write(text="outer rolled back"))
        with atomic():
            bus.dispatch(Write(text="a"))
            with rolled_back():
                bus.dispatch_many([Write(text="savepoint rolled back")])
            bus.dispatch_many([Write(text="b"), Write(text="c")])
        assert work() == ["a", "b", "c"]

    def test_chains_batches_and_unique_keys_obey_it(self):
        def dispatch(prefix):
            bus.dispatch(Write(text=f"{prefix}1"), unique="key")
            bus.dispatch(Chain([Write(text=f"{prefix}2"), Write(text=f"{prefix}3")]))
            return bus.dispatch(Batch([Write(text=f"{prefix}4")], then=Write(text=f"{prefix}5")))

        with rolled_back():
            dropped = dispatch("x")
        with atomic():
            kept = dispatch("a")
            assert queued() == 0
        assert sorted(work()) == ["a1", "a2", "a3", "a4", "a5"]
        assert bus.find_batch(dropped.id) is None
        assert bus.find_batch(kept.id).finished

    def test_transaction_false_sends_it_whatever_happens(self):
        with rolled_back():
            bus.dispatch(Write(text="a"), transaction=False)
        assert work() == ["a"]

    def test_with_autocommit_off_it_waits_for_the_commit(self):
        transaction.set_autocommit(False)
        for text, end in (("x", transaction.rollback), ("a", transaction.commit)):
            bus.dispatch(Write(text=text))
            end()
        transaction.set_autocommit(True)
        assert work() == ["a"]

    def test_a_transaction_on_another_database_holds_it_too(self):
        with rolled_back("other"):
            bus.dispatch(Write(text="x"))
        with atomic("other"):
            bus.dispatch(Write(text="a"))
            with rolled_back("other"):
                bus.dispatch(Write(text="y"))
            assert work() == []
        assert work() == ["a"]

    def test_async_code_inside_a_transaction_joins_it(self):
        for block, prefix in ((rolled_back, "x"), (atomic, "a")):
            with block():
                async_to_sync(bus.adispatch)(Write(text=f"{prefix}1"))
                async_to_sync(bus.adispatch_many)([Write(text=f"{prefix}2")])
                bus.dispatch(AsyncInline(text=f"{prefix}3"))
        assert work() == ["a1", "a2", "a3"]

    def test_an_inline_handler_runs_inside_the_transaction(self):
        with rolled_back():
            bus.dispatch(Inline(text="x"))
            assert notes() == ["x"]
        assert work() == []

    def test_a_chain_with_no_route_needs_no_worker(self):
        with atomic():
            bus.dispatch(Chain([Inline(text="a"), Inline(text="b")]))
        assert notes() == ["a", "b"]

    def test_a_deferred_message_waits_for_the_commit_and_the_response(self):
        def app(environ, start_response):
            with atomic():
                bus.dispatch(Later(text="a"))
                with rolled_back():
                    bus.dispatch(Later(text="x"))
            return [b"done"]

        response = DeferredMiddleware(app)({}, None)
        assert (list(response), notes()) == ([b"done"], [])
        response.close()
        assert is_closed(used[0])
        assert notes() == ["a"]

    def test_atomic_requests_takes_back_the_message_of_a_view_that_fails(self):
        self.client.raise_request_exception = False
        with mock.patch.dict(connection.settings_dict, ATOMIC_REQUESTS=True):
            assert self.client.get("/blocking/bad").status_code == 500
            assert self.client.get("/blocking/good").content == b"awaiting_commit"
        assert work() == ["good"]

    def test_an_async_view_can_dispatch_in_both_ways(self):
        assert self.client.get("/async").content == b"sent awaiting_commit"
        assert async_to_sync(self.async_client.get)("/async").content == b"sent awaiting_commit"
        assert sorted(work()) == ["direct", "direct", "held", "held"]

    def test_a_transactional_handler_that_fails_twice_and_is_redelivered_has_one_effect(self):
        for _ in range(2):
            bus.dispatch(Stumble(), id="the same")
            assert sorted(work()) == ["by bus", "by context", "own"]
        assert bus.failed.show() == []


class Connections(Case):
    def test_a_dead_connection_does_not_fail_the_next_message(self):
        with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=None):
            bus.dispatch(Cut())
            bus.dispatch(Write(text="a"))
            if connection.vendor == "sqlite":  # To Django, its connections are always usable.
                connection.settings_dict["CONN_MAX_AGE"] = 0
            summary = bus.consume(limit=2, concurrency=1, time_limit=60)
        assert (notes(), summary.handled) == (["a"], 1)

    def test_the_relay_connects_again_after_losing_its_connection(self):
        with atomic():
            bus.dispatch(Write(text="a"))
        connection.connection.close()
        with self.assertRaises(TransportUnavailable):
            bus.relay()
        assert (bus.relay(), queued()) == (1, 1)

    def test_conn_max_age_says_whether_a_connection_is_kept(self):
        for max_age, count in ((0, 2), (60, 1)):
            used.clear()
            with mock.patch.dict(connection.settings_dict, CONN_MAX_AGE=max_age):
                bus.dispatch_many([Write(text="a"), Write(text="b")])
                work()
            assert len(set(map(id, used))) == count
            used[-1].close()

    def test_each_async_handler_has_a_connection_that_is_closed_after_it(self):
        bus.dispatch_many([AsyncWrite(text="a"), AsyncWrite(text="b")])
        assert work() == ["a", "b"]
        assert used[0] is not used[1]
        deadline = time.monotonic() + 30
        while not all(map(is_closed, used)):
            assert time.monotonic() < deadline

    def test_an_inline_handler_leaves_its_callers_cursor_open(self):
        Note.objects.bulk_create(Note(text=text) for text in "ab")
        for note in Note.objects.filter(text__in="ab").order_by("id").iterator(chunk_size=1):
            bus.dispatch(Inline(text=note.text * 2))
        assert notes() == ["a", "b", "aa", "bb"]


QUEUED = {"BACKEND": "messenger.contrib.django.mail.EmailBackend"}
QUIET = QUEUED | {"OPTIONS": {"fail_silently": True}}


@override_settings(MAILERS={"default": QUEUED, "quiet": QUIET})
class Mail(Case):
    def test_an_email_goes_only_if_its_transaction_commits(self):
        for block, subject in ((rolled_back, "x"), (atomic, "a")):
            with block():
                assert mail.send_mail(subject, "", "a@example.com", ["b@example.com"]) == 1
        assert mail.send_mail("nobody", "", "a@example.com", []) == 0
        assert work() == ["a"]

    def test_a_bad_email_raises_and_none_beside_it_is_queued(self):
        emails = [(subject, "", "a@example.com", ["b@example.com"]) for subject in ("a", "b\nBcc:")]
        with self.assertRaises(ValueError):
            mail.send_mass_mail(emails)
        assert queued() == 0

    def test_fail_silently_covers_an_email_that_cannot_be_queued(self):
        email = ("a", "too long", "a@example.com", ["b@example.com"])
        with mock.patch.object(bus.application.links["async"], "max_body_size", 10):
            assert mail.send_mail(*email, using="quiet") == 0
            with self.assertRaises(InvalidMessage):
                mail.send_mail(*email)


class Commands(Case):
    def test_call_command_gives_the_output_or_raises(self):
        with atomic():
            bus.dispatch(Write(text="a"))
        call_command("messenger", "stats", "--json", stdout=(output := StringIO()))
        assert json.loads(output.getvalue())["outbox"]["ready"] == 1
        with self.assertRaises(CommandError):
            call_command("messenger", "stats", "nowhere", stderr=output)
        assert "There is no transport 'nowhere'" in output.getvalue()

    def test_the_migrations_match_the_models(self):
        call_command("makemigrations", "messenger", check=True, dry_run=True, verbosity=0)


class InsideTestCase(TestCase):
    def test_the_fake_sees_what_commits_and_drains_it_in_the_tests_transaction(self):
        fake = self.enterContext(bus.fake())
        with rolled_back():
            bus.dispatch(Write(text="x"))
        with atomic():
            bus.dispatch(Write(text="a"))
            assert fake.dispatched() == []
        assert fake.dispatched() == [Write(text="a")]
        bus.dispatch(Stumble())
        fake.drain()
        assert sorted(notes()) == ["a", "by bus", "by context", "own"]

    def test_a_deferred_message_runs_with_the_other_commit_hooks(self):
        with self.captureOnCommitCallbacks(execute=True), atomic():
            bus.dispatch(Later(text="a"))
            assert notes() == []
        assert notes() == ["a"]

    def test_its_own_transaction_holds_nothing(self):
        assert bus.dispatch(Later(text="a")).status is Status.HANDLED
        with atomic():
            assert bus.dispatch(Write(text="b")).status is Status.AWAITING_COMMIT
        assert notes() == ["a"]
