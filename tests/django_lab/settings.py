import json
import os
from pathlib import Path

BASE_DIR = Path(__file__).parent
SECRET_KEY = "test"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = ["django.contrib.staticfiles", "messenger.contrib.django", "lab"]
STATIC_URL = "static/"
ROOT_URLCONF = "lab.views"


def sqlite(name):
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / f"{name}.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        "TEST": {"NAME": BASE_DIR / f"test_{name}.db"},
    }


DATABASES = {
    "default": json.loads(os.environ.get("LAB_DATABASE", "null")) or sqlite("default"),
    "other": sqlite("other"),
}
MESSENGER = {
    "name": "lab",
    "transports": {
        "async": {"dsn": "sqlite:///queue.db", "retry_strategy": {"delay": "10ms"}},
        "later": "deferred://",
    },
    "routing": {"lab.queued.*": "async", "lab.later": "later", "messenger.send_email": "async"},
}
globals().update(json.loads(os.environ.get("LAB_SETTINGS", "{}")))
