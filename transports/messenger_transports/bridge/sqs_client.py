"""The SQS client that kombu builds, called from the I/O loop, with its errors in our words.

kombu's own get and put hide batches, receipts and visibility, so the calls go to its client.
"""

import asyncio
import re
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConnectionError,
    HTTPClientError,
)
from kombu import Connection

from messenger.errors import TransportError, TransportUnavailable
from messenger.threads import ThreadPool
from messenger.transport import TransportConfig, TransportOptions

BATCH = 10
"""The most messages that SQS takes in one call."""

_TIMEOUT = 15.0
_THREADS = 16
_LONGEST_RETENTION = 14 * 86400


class SqsOptions(TransportOptions):
    region: str | None = None
    tls: bool = True
    """For a DSN that names an endpoint of its own."""


class NoReply(TransportUnavailable):
    """The call may have taken effect."""


class NoQueue(TransportError):
    pass


def sqs_name(queue: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", queue)


class SqsClient:
    def __init__(self, config: TransportConfig, options: SqsOptions) -> None:
        self._dsn = config.dsn
        self._options = options
        self._urls: dict[str, str] = {}
        self._client: Any = None
        self._building = threading.Lock()
        self._threads: ThreadPool | None = None

    async def call(
        self, queue: str, action: str, timeout: float = _TIMEOUT, **arguments: Any
    ) -> Any:
        """One SQS action on a queue, which is created first if need be."""
        deadline = monotonic() + timeout
        try:
            url = self._urls.get(queue) or await self.find(queue, self._options.auto_setup, timeout)
            return await self._call(action, deadline, QueueUrl=url, **arguments)
        except NoQueue:
            if self._urls.pop(queue, None) and self._options.auto_setup:
                raise TransportUnavailable(
                    f"The SQS queue {sqs_name(queue)} was deleted."
                ) from None
            raise NoQueue(f"SQS has no queue {sqs_name(queue)}. Run `messenger setup`.") from None

    async def find(self, queue: str, create: bool, timeout: float = _TIMEOUT) -> str:
        name, deadline = sqs_name(queue), monotonic() + timeout
        try:
            try:
                found = await self._call("get_queue_url", deadline, QueueName=name)
            except NoQueue:
                if not create:
                    raise
                attributes = {"MessageRetentionPeriod": str(_LONGEST_RETENTION)}
                found = await self._call(
                    "create_queue", deadline, QueueName=name, Attributes=attributes
                )
        except NoReply as error:
            raise TransportUnavailable(str(error)) from None
        self._urls[queue] = found["QueueUrl"]
        return self._urls[queue]

    def close(self) -> None:
        threads, client, self._threads, self._client = self._threads, self._client, None, None
        if threads:
            threads.close()
        if client:
            client.close()

    async def _call(self, action: str, deadline: float, **arguments: Any) -> Any:
        self._threads = self._threads or ThreadPool(_THREADS, "messenger-sqs")
        try:
            async with asyncio.timeout(deadline - monotonic()):
                return await self._threads.run(
                    partial(self._call_blocking, action, arguments, deadline)
                )
        except TimeoutError:
            raise NoReply("SQS did not answer in time.") from None

    def _call_blocking(self, action: str, arguments: dict[str, Any], deadline: float) -> Any:
        if monotonic() > deadline:  # It waited for a thread until its caller gave up.
            raise TransportUnavailable("SQS did not answer in time.")
        try:
            with self._building:
                client = self._client = self._client or self._build()
            call: Callable[..., Any] = getattr(client, action)
            return call(**arguments)
        except ConnectionError as error:
            raise TransportUnavailable(f"Cannot reach SQS: {error}.") from None
        except HTTPClientError as error:
            raise NoReply(f"Lost the connection to SQS: {error}.") from None
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            if "NonExistentQueue" in code or code == "QueueDoesNotExist":
                raise NoQueue(code) from None
            is_passing = (
                "Throttl" in code or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
            )
            raise (NoReply if is_passing else TransportError)(f"SQS refused: {error}") from None
        except BotoCoreError as error:
            raise TransportError(f"Cannot use SQS: {error}.") from None

    def _build(self) -> Any:
        dsn, options = self._dsn, self._options
        connection = Connection(
            transport="sqs",
            # Symfony writes sqs://default for AWS itself.
            hostname=None if dsn.host == "default" else dsn.host,
            port=dsn.port,
            userid=dsn.user,
            password=dsn.password,
            transport_options={
                "region": options.region,
                "is_secure": options.tls,
                # Or kombu would list every queue in the account.
                "predefined_queues": {"none": {"url": "none"}},
                # A call that is tried again behind our back could send twice, past our deadline.
                "client-config": {
                    "retries": {"total_max_attempts": 1},
                    "connect_timeout": 5,
                    "read_timeout": _TIMEOUT,
                    "max_pool_connections": _THREADS,
                },
            },
        )
        if dsn.host in (None, "default"):
            connection.hostname = None  # kombu's default is localhost.
        return connection.transport.Channel(connection.transport).sqs()
