"""The web examples, behind real servers and with real workers."""

import json
from pathlib import Path

import pytest

from support.postbox import Postbox
from support.site import Site

EXAMPLES = Path(__file__).parents[1] / "examples"
ADA, BOB = "ada@example.com", "bob@example.com"


@pytest.fixture
def postbox():
    (server := Postbox()).start()
    yield server
    server.stop()


def check_shop(site, client, post, messenger):
    assert post({"email": BOB, "quantity": 11}).status_code == 400
    order = post({"email": ADA, "quantity": 2}).json()
    assert order["status"] == "placed"
    assert json.loads(site.run(*messenger, "stats", "--json"))["outbox"]["ready"] == 1

    def shown():
        return client.get(f"/orders/{order['id']}").json()

    site.wait_until(lambda: shown()["views"])  # With no worker yet.
    worker = site.start(*messenger, "consume")
    site.wait_until(lambda: shown()["status"] == "confirmed")
    return worker


@pytest.mark.parametrize(
    "server",
    ["manage.py runserver --noreload {port}", "-m uvicorn config.asgi:application --port {port}"],
    ids=["wsgi", "asgi"],
)
def test_the_django_shop_confirms_and_mails_only_the_orders_that_commit(tmp_path, postbox, server):
    with Site(EXAMPLES / "django_shop", tmp_path, MAILER_DSN=postbox.dsn()) as site:
        assert "WARNING" not in site.run("manage.py", "migrate")
        with site.serve(server) as client:
            messenger = ["manage.py", "messenger"]
            worker = check_shop(
                site, client, lambda form: client.post("/orders", data=form), messenger
            )
        site.wait_until(lambda: postbox.accepted)
        worker.terminate()
        assert worker.wait(30) == 0
        assert postbox.reached == [ADA]


def test_the_fastapi_shop_confirms_only_the_orders_that_commit(tmp_path):
    with Site(EXAMPLES / "fastapi_shop", tmp_path) as site:
        messenger = ["-m", "messenger"]
        site.run(*messenger, "setup")
        with site.serve("-m uvicorn app:app --port {port}") as client:
            worker = check_shop(
                site, client, lambda form: client.post("/orders", json=form), messenger
            )
        worker.terminate()
        assert worker.wait(30) == 0
        assert "Traceback" not in site.log()


def test_the_flask_shop_queues_a_receipt_and_counts_the_visit_itself(tmp_path):
    with Site(EXAMPLES / "flask_shop", tmp_path) as site:
        with site.serve("-m flask run --port {port}") as client:
            assert client.post("/orders", data={"email": ADA}).status_code == 202
        site.wait_until(lambda: "Counted a visit to /orders" in site.log())
        assert f"Receipt sent to {ADA}" in site.run(
            "-m", "messenger", "consume", "--stop-when-empty"
        )
