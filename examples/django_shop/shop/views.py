from django.core.exceptions import BadRequest
from django.forms import model_to_dict, modelform_factory
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from messenger.contrib.django import bus
from shop.messages import OrderPlaced, OrderViewed
from shop.models import Order

IN_STOCK = 10
OrderForm = modelform_factory(Order, fields=["email", "quantity"])


@require_POST
def place_order(request):
    if not (form := OrderForm(request.POST)).is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    bus.dispatch(OrderPlaced(order=order))  # It is part of the request's transaction,
    if order.quantity > IN_STOCK:
        raise BadRequest("We have too few.")  # so this takes back both the order and the message.
    return JsonResponse(model_to_dict(order), status=201)


def show_order(request, id):
    order = get_object_or_404(Order, id=id)
    bus.dispatch(OrderViewed(order_id=id))  # Handled in this process, after the response.
    return JsonResponse(model_to_dict(order))


urlpatterns = [path("orders", place_order), path("orders/<int:id>", show_order)]
