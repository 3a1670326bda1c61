import os

from examples.shop.messages import BookShipment, ChargeCard, SendReceipt
from messenger import Context, handler, provider


class Carrier:
    """Stands in for a partner's API, which is down while CARRIER=down."""

    def book(self, order_id: int) -> str:
        if os.environ.get("CARRIER") == "down":
            raise ConnectionError("the carrier is not answering")
        return f"PARCEL-{order_id}"


@provider
def carrier() -> Carrier:
    return Carrier()


@handler
def send_receipt(message: SendReceipt) -> None:
    print(f"Receipt for order {message.order_id} sent to {message.email}")


@handler
async def charge_card(message: ChargeCard, context: Context) -> None:
    if context.attempt < 3:  # Stands in for a bank that has a bad moment.
        raise TimeoutError("the bank did not answer")
    print(f"Charged {message.amount} for order {message.order_id}")


@handler
def book_shipment(message: BookShipment, carrier: Carrier) -> None:
    print(f"Order {message.order_id} ships as {carrier.book(message.order_id)}")
