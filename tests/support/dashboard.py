"""The dashboard as a browser with no script would use it."""

import html
import re

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from messenger.dashboard import Dashboard
from support.waiting import wait_until

TOKEN = "a-long-enough-token"


class Visitor:
    def __init__(self, bus, prefix="/ops/queues", **options):
        app = Dashboard(bus, **options or {"authorize": lambda request: True})
        self.http = TestClient(
            Starlette(routes=[Mount(prefix, app)]), base_url=f"http://localhost{prefix}/"
        )

    def open(self, page="", **query):
        """Once the brokers have answered, which on a busy machine may take a refresh or two."""

        def answered():
            response = self.http.get(page, params=query or None)
            return "Waiting for" not in response.text and response

        return wait_until(answered)

    def post(self, page, headers=None, **fields):
        csrf = re.search('name="csrf" value="(.*?)"', self.open().text)[1]
        return self.http.post(page, data={"csrf": csrf, **fields}, headers=headers)

    def refs(self, **query):
        return re.findall('name="ref" value="(.*?)"', self.open("failed", **query).text)

    def message(self, **query):
        """The text of the first one that is listed."""
        return text_of(self.open("message", ref=self.refs(**query)[0], **query))


def text_of(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())
