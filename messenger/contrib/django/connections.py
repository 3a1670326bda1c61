"""Doing for each handler what Django does for each request: closing stale connections."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from asgiref.sync import SyncToAsync, ThreadSensitiveContext
from django.db import connections


class _Thread(threading.local):
    is_in_use = False


_thread = _Thread()


def fresh_connections() -> AbstractContextManager[None]:
    if is_in_a_loop():
        is_in_a_request = SyncToAsync.thread_sensitive_context.get(None) is not None
        return nullcontext() if is_in_a_request else _own_thread_for_queries()
    return nullcontext() if _thread.is_in_use else _closing_stale()


@contextmanager
def keeping_connections() -> Iterator[None]:
    """A handler that runs inline shares its caller's connections, with their open cursors."""
    was_in_use, _thread.is_in_use = _thread.is_in_use, True
    try:
        yield
    finally:
        _thread.is_in_use = was_in_use


def is_in_a_loop() -> bool:
    return asyncio._get_running_loop() is not None


@contextmanager
def _closing_stale() -> Iterator[None]:
    _close_stale()
    try:
        with keeping_connections():
            yield
    finally:
        _close_stale()


def _close_stale() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.queries_log.clear()
            connection.close_if_unusable_or_obsolete()


@contextmanager
def _own_thread_for_queries() -> Iterator[None]:
    """As `async with ThreadSensitiveContext()`, closing the thread's connections if it had any."""
    context = ThreadSensitiveContext()
    token = SyncToAsync.thread_sensitive_context.set(context)
    try:
        yield
    finally:
        SyncToAsync.thread_sensitive_context.reset(token)
        if executor := SyncToAsync.context_to_thread_executor.pop(context, None):
            executor.submit(connections.close_all)
            executor.shutdown(wait=False)
