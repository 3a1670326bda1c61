import os

from django.core.asgi import get_asgi_application

from messenger.contrib.asgi import DeferredMiddleware

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
application = DeferredMiddleware(get_asgi_application())
