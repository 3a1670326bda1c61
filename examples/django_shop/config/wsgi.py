import os

from django.core.wsgi import get_wsgi_application

from messenger.contrib.wsgi import DeferredMiddleware

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
application = DeferredMiddleware(get_wsgi_application())
