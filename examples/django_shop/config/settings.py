import os
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent
SECRET_KEY = "only for this example"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.views"
WSGI_APPLICATION = "config.wsgi.application"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": BASE_DIR / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        "ATOMIC_REQUESTS": True,
    }
}

INSTALLED_APPS = ["messenger.contrib.django", "shop"]
MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}
MESSENGER = {
    "name": "django_shop",
    "transports": {
        "async": os.environ.get("MESSENGER_DSN", "sqlite:///var/messenger.db"),
        "later": "deferred://",
    },
    "routing": {"shop.order_placed": "async", "shop.order_viewed": "later"},
}
if mailer := os.environ.get("MAILER_DSN"):
    MESSENGER["mailer"] = mailer
    MESSENGER["routing"]["messenger.send_email"] = "async"
    MAILERS["default"]["BACKEND"] = "messenger.contrib.django.mail.EmailBackend"
