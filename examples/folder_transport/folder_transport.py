"""`folder:///path`: a whole transport, to show how small one is. It does not sync to disk.

A message is a file called `VISIBLE_AT.ORDER.TOKEN`. Renaming is atomic, so a worker claims one by
renaming it to a later time with a token of its own.
"""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from time import monotonic, time_ns

from messenger.errors import TransportError
from messenger.transport import Counts, Delivery, Packet, TransportConfig, TransportOptions


def visible(folder: Path) -> list[Path]:
    now = time_ns()
    files = [file for file in folder.glob("*.*.*") if int(file.name.split(".")[0]) <= now]
    return sorted(files, key=lambda file: file.name.split(".")[1])


def hide(file: Path, seconds: float) -> Path:
    order = file.name.split(".")[1]
    return file.rename(file.with_name(f"{time_ns() + int(seconds * 1e9)}.{order}.{token_hex(4)}"))


def read(file: Path) -> Delivery:
    head, _, body = file.read_bytes().partition(b"\n")
    message_id, headers = json.loads(head)
    return Delivery(message_id, body, headers, receipt=file)


class FolderTransport:
    max_delay = float("inf")

    def __init__(self, config: TransportConfig) -> None:
        options = config.parse(TransportOptions)
        self.queues = config.queue_names(options)
        self.lease = options.lease
        self._root = Path(config.dsn.path)

    async def send(self, packets: Sequence[Packet], timeout: float) -> list[TransportError | None]:
        for packet in packets:
            folder = self._root / (packet.queue or self.queues[0])
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f"draft.{time_ns()}{token_hex(4)}"
            draft.write_bytes(
                json.dumps([packet.id, packet.headers]).encode() + b"\n" + packet.body
            )
            hide(draft, packet.delay)
        return [None] * len(packets)

    async def receiver(self, queue: str) -> FolderReceiver:
        return FolderReceiver(self._root / queue, self.lease)

    async def count(self, queue: str) -> Counts:
        return Counts(len(visible(self._root / queue)), delayed=None, in_flight=None)

    async def purge(self, queue: str) -> int:
        files = visible(self._root / queue)
        for file in files:
            file.unlink(missing_ok=True)
        return len(files)

    async def browse(self, queue: str) -> FolderCursor:
        return FolderCursor(visible(self._root / queue))

    async def close(self) -> None:
        """There is no connection."""


class FolderReceiver:
    def __init__(self, folder: Path, lease: float) -> None:
        self._folder = folder
        self._lease = lease
        self._stopped = False

    async def receive(self, limit: int, *, prefetch: int, wait: float) -> list[Delivery]:
        deadline = monotonic() + wait
        taken: list[Delivery] = []
        while prefetch and not self._stopped:
            for file in visible(self._folder)[:limit]:
                with suppress(FileNotFoundError):  # Another worker was quicker.
                    taken.append(read(hide(file, self._lease)))
            if taken or monotonic() >= deadline:
                break
            await asyncio.sleep(0.02)
        return taken

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            delivery.receipt.unlink(missing_ok=True)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._hide(deliveries, 0)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._hide(deliveries, self._lease)

    async def stop(self) -> None:
        self._stopped = True

    async def close(self) -> None:
        """What is still held shows again when its lease ends."""

    def _hide(self, deliveries: Sequence[Delivery], seconds: float) -> None:
        for delivery in deliveries:
            try:
                delivery.receipt = hide(delivery.receipt, seconds)
            except FileNotFoundError:
                delivery.lost = True


class FolderCursor:
    def __init__(self, files: list[Path]) -> None:
        self._files = files

    async def read(self, limit: int) -> list[Delivery]:
        page, self._files = self._files[:limit], self._files[limit:]
        return [read(file) for file in page]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            delivery.receipt.unlink(missing_ok=True)

    async def close(self) -> None:
        """It holds nothing."""
