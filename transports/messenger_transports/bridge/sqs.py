"""Amazon SQS, on standard queues.

In format version 1 a message's text is the body, and the attribute `messenger` is JSON with its
`id` and `headers`. A body that SQS would not take as text is `=` and its base64, and is marked
`"base64": true`.
"""

import asyncio
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from math import ceil, inf
from time import monotonic
from typing import Any, NamedTuple

from messenger.errors import MessageRejected, OutcomeUnknown, TransportError, TransportUnavailable
from messenger.transport import (
    Counts,
    Delivery,
    Packet,
    TransportConfig,
    dead_letter_queue,
    load_headers,
    with_companions,
)
from messenger_transports.batches import batches
from messenger_transports.bridge.sqs_client import BATCH, NoReply, SqsClient, SqsOptions, sqs_name
from messenger_transports.line import require_one_host

_ATTRIBUTE = "messenger"
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_LARGEST_CALL = 1024 * 1024
_BROWSING_SECONDS = 300


class _Receipt(NamedTuple):
    message_id: str
    handle: str


def _entry(index: int, packet: Packet) -> dict[str, Any]:
    about: dict[str, Any] = {"id": packet.id, "headers": packet.headers}
    text = packet.body.decode(errors="surrogateescape")
    if not text.strip() or _NOT_XML.search(text):
        text, about["base64"] = "=" + b64encode(packet.body).decode(), True
    return {
        "Id": str(index),
        "MessageBody": text,
        "DelaySeconds": ceil(packet.delay),
        "MessageAttributes": {_ATTRIBUTE: {"DataType": "String", "StringValue": json.dumps(about)}},
    }


def _delivery(message: dict[str, Any]) -> Delivery:
    texts = {k: v.get("StringValue", "") for k, v in message.get("MessageAttributes", {}).items()}
    receipt = _Receipt(message["MessageId"], message["ReceiptHandle"])
    body = message["Body"].encode()
    returns = int(message.get("Attributes", {}).get("ApproximateReceiveCount", 1)) - 1
    match load_headers(texts.get(_ATTRIBUTE, "{}")):
        case {"id": str(message_id), "headers": dict(headers), **rest}:
            with suppress(ValueError):
                body = b64decode(body[1:]) if rest.get("base64") else body
            return Delivery(message_id, body, headers, receipt, returns)
    return Delivery(receipt.message_id, body, texts, receipt, returns)  # From another client.


def _size(entry: dict[str, Any]) -> int:
    return len(entry["MessageBody"].encode()) + len(str(entry["MessageAttributes"]))


class SqsTransport:
    max_delay = 900.0

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(SqsOptions)
        require_one_host(config)
        if config.dsn.path.strip("/"):
            raise config.error("name the queue in `options.queues`, not in the DSN's path", "dsn")
        self.queues = config.server_queue_names(options)
        for queue in self.queues:
            if queue.endswith(".fifo"):
                raise config.error(
                    "a FIFO queue cannot delay a message, as a retry must", "options"
                )
            if max(map(len, with_companions(queue))) > 80:
                raise config.error(f"{queue!r} is over the 71 characters that a name may take")
        names = [sqs_name(name) for q in self.queues for name in with_companions(q)]
        if len(set(names)) < len(names):
            raise config.error("two of these would be one on SQS, where a dot becomes -", "options")
        self.lease = min(max(3, ceil(options.lease)), 43200)  # A poll alone takes up to a second.
        self._client = SqsClient(config, options)

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        deadline = monotonic() + timeout
        results: list[TransportError | None] = [None] * len(packets)
        by_queue: dict[str, list[dict[str, Any]]] = {}
        for index, packet in enumerate(packets):
            entry = _entry(index, packet)
            # Twice, as characters outside ASCII take more room in the attribute than in a header.
            if _size(entry) > (largest := _LARGEST_CALL - 2 * packet.spare_bytes):
                results[index] = MessageRejected(f"SQS has room for {largest:,} bytes.")
            else:
                by_queue.setdefault(packet.queue or self.queues[0], []).append(entry)

        async def send_batch(queue: str, entries: list[dict[str, Any]]) -> None:
            try:
                reply = await self._client.call(
                    queue, "send_message_batch", deadline - monotonic(), Entries=entries
                )
            except TransportError as error:
                for index in (int(entry["Id"]) for entry in entries):
                    is_unknown = isinstance(error, NoReply)
                    results[index] = (
                        OutcomeUnknown(str(error), packets[index].id) if is_unknown else error
                    )
                return
            for failed in reply.get("Failed", ()):
                kind = MessageRejected if failed["SenderFault"] else TransportUnavailable
                results[int(failed["Id"])] = kind(
                    f"SQS refused: {failed.get('Message', failed['Code'])}"
                )

        await asyncio.gather(
            *(
                send_batch(queue, batch)
                for queue, entries in by_queue.items()
                for batch in batches(entries, _size, most_items=BATCH, most_bytes=_LARGEST_CALL)
            )
        )
        return results

    async def receiver(self, queue: str) -> SqsReceiver:
        await self.count(queue)
        return SqsReceiver(self._client, queue, self.lease)

    async def setup(self) -> None:
        for queue in self.queues:
            for name in with_companions(queue):
                await self._client.find(name, create=True)

    async def risks(self) -> list[str]:
        parked = ", ".join(sqs_name(dead_letter_queue(queue)) for queue in self.queues)
        return [f"SQS deletes any message after 14 days at most, those parked in {parked} too."]

    async def count(self, queue: str) -> Counts:
        names = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "Delayed", "NotVisible")]
        reply = await self._client.call(queue, "get_queue_attributes", AttributeNames=names)
        return Counts(*(int(reply["Attributes"][name]) for name in names))

    async def purge(self, queue: str) -> int:
        counts = await self.count(queue)
        await self._client.call(queue, "purge_queue")
        return (counts.ready or 0) + (counts.delayed or 0)

    async def browse(self, queue: str) -> SqsCursor:
        receiver = SqsReceiver(self._client, queue, _BROWSING_SECONDS)
        return SqsCursor(receiver, (await self.count(queue)).ready or 0)

    async def close(self) -> None:
        self._client.close()


class SqsReceiver:
    def __init__(self, client: SqsClient, queue: str, lease: int) -> None:
        self._client = client
        self._queue = queue
        self._lease = lease
        self._stopped = False
        self._lease_ends: dict[Delivery, float] = {}

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        while prefetch and not self._stopped:
            # Never a short poll, which asks only some of SQS's servers and may miss a message.
            started = monotonic()
            reply = await self._client.call(
                self._queue,
                "receive_message",
                MaxNumberOfMessages=min(limit, BATCH),
                AttributeNames=["ApproximateReceiveCount"],
                MessageAttributeNames=["All"],
                VisibilityTimeout=self._lease,
                WaitTimeSeconds=1,
            )
            deliveries = [_delivery(message) for message in reply.get("Messages", ())]
            self._lease_ends.update(dict.fromkeys(deliveries, started + self._lease))
            if deliveries or monotonic() >= deadline:
                return deliveries
        return []

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._each("delete_message_batch", deliveries)
        self._forget(deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._each("change_message_visibility_batch", deliveries, VisibilityTimeout=0)
        self._forget(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        started = monotonic()
        await self._each(
            "change_message_visibility_batch", deliveries, VisibilityTimeout=self._lease
        )
        for delivery in deliveries:
            if delivery in self._lease_ends:
                self._lease_ends[delivery] = started + self._lease

    async def stop(self) -> None:
        self._stopped = True

    async def close(self) -> None:
        await self.release(list(self._lease_ends))

    def _forget(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._lease_ends.pop(delivery, None)

    async def _each(self, action: str, deliveries: Sequence[Delivery], **fields: int) -> None:
        # SQS may honour a stale receipt, so the clock has to say whether a message is still ours.
        for delivery in deliveries:
            delivery.lost |= self._lease_ends.get(delivery, inf) < monotonic()
        held = [d for d in deliveries if d in self._lease_ends and not d.lost]

        async def call(batch: list[Delivery]) -> None:
            entries = [
                {"Id": str(index), "ReceiptHandle": delivery.receipt.handle, **fields}
                for index, delivery in enumerate(batch)
            ]
            for failed in (await self._client.call(self._queue, action, Entries=entries)).get(
                "Failed", ()
            ):
                if not failed["SenderFault"]:
                    raise TransportUnavailable(f"SQS failed with {failed['Code']}.")
                batch[int(failed["Id"])].lost = True

        await asyncio.gather(*(call(held[i : i + BATCH]) for i in range(0, len(held), BATCH)))


class SqsCursor:
    """Hides what it has read, which is the only way to see further into a queue."""

    def __init__(self, receiver: SqsReceiver, count: int) -> None:
        self._receiver = receiver
        self._unread = count
        self._seen: set[str] = set()

    async def read(self, limit: int) -> list[Delivery]:
        while self._unread > 0:
            taken = await self._receiver.receive(min(limit, self._unread), prefetch=limit, wait=0)
            page = [delivery for delivery in taken if delivery.receipt.message_id not in self._seen]
            self._seen.update(delivery.receipt.message_id for delivery in page)
            self._unread -= len(page)
            if page or not taken:
                return page
        return []

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._receiver.ack(deliveries)

    async def close(self) -> None:
        with suppress(TransportError):
            await self._receiver.close()
