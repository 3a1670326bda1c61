from decimal import Decimal

from messenger import Message


class SendReceipt(Message, name="shop.send_receipt"):
    order_id: int
    email: str


class ChargeCard(Message, name="shop.charge_card"):
    order_id: int
    amount: Decimal


class BookShipment(Message, name="shop.book_shipment"):
    order_id: int
