from asgiref.sync import sync_to_async
from django.db.transaction import atomic
from django.http import HttpResponse
from django.urls import path

from lab.handlers import Write
from messenger.contrib.django import bus


def blocking(request, text):
    status = bus.dispatch(Write(text=text)).status
    if text == "bad":
        raise ValueError(text)
    return HttpResponse(status)


async def asynchronous(request):
    direct = await bus.adispatch(Write(text="direct"))
    held = await sync_to_async(atomic(bus.dispatch))(Write(text="held"))
    return HttpResponse(f"{direct.status} {held.status}")


urlpatterns = [path("blocking/<text>", blocking), path("async", asynchronous)]
