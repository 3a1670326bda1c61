"""Billing charges for each order, and sends the invoice once it has shipped."""

from messenger import Context, Message, handler


class OrderPlaced(Message, name="shop.order_placed"):
    """The shop's event, with only the fields that billing needs."""

    order_id: int
    total_cents: int


class OrderShipped(Message, name="warehouse.order_shipped"):
    order_id: int


@handler
def charge(order: OrderPlaced, context: Context) -> None:
    if context.attempt == 1:  # To show a retry, which the warehouse never sees.
        raise ConnectionError("the bank did not answer")
    print(f"Charged {order.total_cents} cents [{context.correlation_id}]", flush=True)


@handler
def invoice(shipment: OrderShipped, context: Context) -> None:
    print(f"Invoiced order {shipment.order_id} [{context.correlation_id}]", flush=True)
