from django.core.mail import send_mail
from django.db.models import F

from messenger import handler
from messenger.contrib.django import Transactional
from shop.messages import OrderPlaced, OrderViewed
from shop.models import Order


@handler(middleware=[Transactional()])  # The change and the queued e-mail commit together, once.
def confirm_order(message: OrderPlaced) -> None:
    order = message.order
    order.status = "confirmed"
    order.save(update_fields=["status"])
    send_mail(f"Order {order.id}", "Thank you.", "shop@example.com", [order.email])


@handler
def count_view(message: OrderViewed) -> None:
    Order.objects.filter(id=message.order_id).update(views=F("views") + 1)
