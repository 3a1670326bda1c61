from messenger import Message, Ref
from shop.models import Order


class OrderPlaced(Message, name="shop.order_placed"):
    order: Ref[Order]


class OrderViewed(Message, name="shop.order_viewed"):
    order_id: int
