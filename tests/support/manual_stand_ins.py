"""What the manual's samples take for granted: a shop's modules, and each page's own names."""

ENVIRONMENT = {
    "MESSENGER_DSN": "amqp://localhost",
    "MAIL_DSN": "in-memory://",
    "REDIS": "redis://localhost",
}

FILES = {
    "messenger.yaml": """
name: shop
handlers: [shop.handlers]
transports: {async: 'in-memory://', mail: 'in-memory://'}
routing: {'*': async}
rate_limits: {carrier: {limit: 50, per: 1s}}
outbox: sqlite:///shop.db
""",
    "receipt.pdf": "%PDF",
    "stock.py": "",
    "shop/__init__.py": "",
    "shop/messages.py": """
from messenger import Message

class OrderPlaced(Message, name="shop.order_placed"): order_id: int
class SendReceipt(Message): order_id: int = 0; email: str = ""
class WarmCache(Message): ...
class SendDigest(Message): ...
class PollCarrier(Message): carrier: str
""",
    "shop/handlers.py": """
from messenger import handler
from shop.messages import *

@handler
def send_receipt(message: SendReceipt): ...
""",
    "shop/middleware.py": "async def audit(envelope, call_next): return await call_next(envelope)",
    "shop/formats.py": "class CloudEvents: encode = decode = lambda self, message: message",
    "shop/db.py": """
from sqlalchemy import create_engine, orm
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

engine = create_engine("sqlite:///shop.db")
Session = orm.sessionmaker(engine)
AsyncSession = async_sessionmaker(create_async_engine("sqlite+aiosqlite:///shop.db"))
""",
    "shop/models.py": """
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from shop.db import engine

class Row(DeclarativeBase): id: Mapped[int] = mapped_column(primary_key=True)
class Order(Row): __tablename__ = "orders"; total: Mapped[int | None]; email: Mapped[str | None]
class Invoice(Row): __tablename__ = "invoices"; order_id: Mapped[int | None]

Row.metadata.create_all(engine)
""",
    "shop/app.py": """
from messenger import Bus
from shop.messages import SendReceipt

bus = Bus.from_yaml()

def place_order(order_id): bus.dispatch(SendReceipt(order_id=order_id))
""",
}

IMPORTS = """
import asyncio, os
from messenger import *
from messenger.middleware import *
"""

_SHOP = """
from shop.app import bus
from shop.messages import *

def ready(): return bus.stats()["async"].ready
"""


def _messages(names, fields="..."):
    return "".join(f"class {name}(Message): {fields}\n" for name in names.split())


# For each page, what runs before its Python blocks, and what checks them afterwards.
PLAIN = _SHOP, ""
AROUND = {
    "README.md": (
        """
import sys
from pathlib import Path
from messenger.cli.init import init

init(Path("first"))
os.chdir("first")
sys.path.insert(0, os.getcwd())
del os.environ["MESSENGER_DSN"]
""",
        """
assert (stats := bus.stats()["async"]).ready + stats.delayed
sys.exit()  # Its handler is the one in hello.py.
""",
    ),
    "docs/configuration.md": (_SHOP + "@handler\ndef reserve_stock(m: OrderPlaced): ...", ""),
    "docs/dashboard.md": (
        _SHOP + "from starlette.applications import Starlette\napp = Starlette()",
        "assert [route.path for route in app.routes] == ['/queues']",
    ),
    "docs/django.md": (
        """
import sys
sys.path.insert(0, f"{REPOSITORY}/examples/django_shop")
os.environ |= {"DJANGO_SETTINGS_MODULE": "config.settings", "MESSENGER_DSN": "in-memory://"}

import django, config.settings, unittest
config.settings.DATABASES["default"]["NAME"] = "django.db"
config.settings.MESSENGER["routing"]["*"] = "async"
config.settings.ALLOWED_HOSTS = ["testserver"]
django.setup()

from django.core.management import call_command
from django.db import transaction
from django.test import TestCase
from shop.views import Order, OrderForm

call_command("migrate")
INSTALLED_APPS = []
form = OrderForm({"email": "ada@example.com", "quantity": 1})
class SendReceipt(Message): order_id: int
""",
        """
Bus(**MESSENGER).check()
assert bus.stats()["outbox"].ready == 1
Order.objects.all().delete()
from shop.messages import OrderPlaced
assert unittest.main(__name__, "OrderTests", ["test"], exit=False).result.wasSuccessful()
sys.exit()  # Its handlers belong to Django's bus.
""",
    ),
    "docs/events.md": (_SHOP, "assert ready() == 1"),
    "docs/failures.md": (
        _SHOP + "class CarrierBusy(Exception): retry_after = 5",
        "assert decide(bus.dispatch(WarmCache()), CarrierBusy()) == 5",
    ),
    "docs/handlers.md": (
        _SHOP
        + _messages("ProductChanged")
        + """
import logging
from collections.abc import Iterator
from sqlalchemy.orm import Session
from shop.db import Session as SessionLocal

log = logging.getLogger()
""",
        "Bus([reserve_stock, session], middleware=[audit]).handle(OrderPlaced(order_id=7))",
    ),
    "docs/job-middleware.md": (
        _SHOP
        + _messages("BookShipment", "order_id: int; user_id: int")
        + _messages("RebuildIndex", "shop_id: int"),
        "assert bus.dispatch(RebuildIndex(shop_id=7), unique=7).status == 'duplicate'",
    ),
    "docs/mail.md": (
        _SHOP
        + """
import django.conf, django.core.mail
django.conf.settings.configure()
email = django.core.mail.EmailMessage("Hi", "Hello", "shop@example.com", ["ada@example.com"])
""",
        "assert ready() == 1\nBus(transports={'async': 'in-memory://'}, **MESSENGER).check()",
    ),
    "docs/microservices.md": (
        "from pydantic import ConfigDict\nfrom pydantic.alias_generators import to_camel",
        """
assert CustomerJoined.upgrade_payload({"name": "Ada Lovelace"})["last"] == "Lovelace"
@handler
def hear(message: SendReceipt): assert message.order_id == 7
events = {"dsn": "in-memory://", "serializer": CloudEvents()}
bus = Bus([hear], transports={"events": events}, routing={"*": "events"})
bus.dispatch(SendReceipt(order_id=7))
assert bus.consume(stop_when_empty=True).handled == 1
""",
    ),
    "docs/store.md": (
        _SHOP + "sku = 'tea'\nclass carrier: quote = lambda sku: 950",
        "assert quote == bus.cache.get('quote:tea') == 950",
    ),
    "docs/testing.md": (_SHOP, "test_an_order_gets_a_receipt()"),
    "docs/transactions.md": (
        _SHOP
        + """
from sqlalchemy.orm import Session
from shop.models import Invoice, Order, engine

bus.setup()
row = Invoice(id=17)
""",
        "assert (ready(), bus.stats()['outbox'].ready) == (1, 1)",
    ),
    "docs/transports.md": (_SHOP + "from shop.handlers import send_receipt", ""),
    "docs/web.md": (
        _SHOP
        + """
from types import SimpleNamespace
from shop.db import AsyncSession as sessions
from shop.models import Order

bus.setup()
views = []
app = SimpleNamespace(post=lambda path: views.append)
request = SimpleNamespace(form={"email": "ada@example.com"})
OrderForm = SimpleNamespace
""",
        """
async def post():
    await views[0](OrderForm(**request.form))
    await sessions.kw["bind"].dispose()
asyncio.run(post())
views[1]()
assert (ready(), bus.stats()["outbox"].ready) == (1, 1)
""",
    ),
    "docs/workflows.md": (
        _SHOP
        + _messages("Download Normalize Publish TellHost ImportRow", "id: int")
        + _messages("Done Alert CleanUp")
        + "reader = [{'id': 1}, {'id': 2}]",
        "assert (ready(), bus.find_batch(sent.id).total) == (3, 2)",
    ),
}

# Start-up checks every handler that the page declares.
CHECK_HANDLERS = """
import sys
Bus(
    [sys.modules[__name__]],
    name="shop",
    outbox="sqlite:///shop.db",
    rate_limits={"carrier": {"limit": 50, "per": 1}},
).check()
"""
