"""In this folder:

python manage.py migrate
python manage.py runserver
python manage.py messenger consume
curl localhost:8000/orders -d email=ada@example.com -d quantity=2
curl localhost:8000/orders/1
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "config.settings")
    execute_from_command_line()
