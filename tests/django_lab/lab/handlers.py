from asgiref.sync import sync_to_async
from django.db import connection

from lab.models import Note
from messenger import Context, Message, handler
from messenger.contrib.django import Transactional, bus
from messenger.mail import SendEmail


class Write(Message, name="lab.queued.write"):
    text: str


class AsyncWrite(Message, name="lab.queued.async_write"):
    text: str


class Stumble(Message, name="lab.queued.stumble"):
    """Its handler writes, dispatches in both ways, and fails twice."""


class Cut(Message, name="lab.queued.cut"):
    """Its handler leaves a dead connection behind."""


class Later(Message, name="lab.later"):
    text: str


class Inline(Message):
    text: str


class AsyncInline(Message):
    text: str


used = []


@handler
def write(message: Write | Later | Inline):
    Note.objects.create(text=message.text)
    used.append(connection.connection)


@handler
async def write_async(message: AsyncWrite):
    await Note.objects.acreate(text=message.text)
    used.append(await sync_to_async(lambda: connection.connection)())


@handler
async def pass_on(message: AsyncInline):
    await bus.adispatch(Write(text=message.text))


@handler(middleware=[Transactional()])
def stumble(message: Stumble, context: Context):
    Note.objects.create(text="own")
    context.dispatch(Write(text="by context"))
    bus.dispatch(Write(text="by bus"))
    if context.attempt < 3:
        raise ValueError("not yet")


@handler
def cut(message: Cut):
    connection.ensure_connection()
    connection.connection.close()
    Note.objects.count()


@handler
def mail(message: SendEmail):
    Note.objects.create(text=message.subject)
