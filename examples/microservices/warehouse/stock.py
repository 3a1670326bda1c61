"""The warehouse ships each order, and announces that it has."""

from messenger import Context, Message, handler


class OrderPlaced(Message, name="shop.order_placed"):
    """The shop's event, with only the fields that the warehouse needs."""

    order_id: int
    skus: list[str]


class OrderShipped(Message, name="warehouse.order_shipped"):
    order_id: int


@handler
def ship(order: OrderPlaced, context: Context) -> None:
    print(f"Shipping {', '.join(order.skus)} [{context.correlation_id}]", flush=True)
    context.dispatch(OrderShipped(order_id=order.order_id))
