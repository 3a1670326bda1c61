"""A Django project for test_django.py, which runs a copy of it and the tests in lab/cases.py."""

import os

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
execute_from_command_line()
