"""The shop announces an order, and does not know who listens. Run it to place one."""

from pathlib import Path

from messenger import Bus, Message


class OrderPlaced(Message, name="shop.order_placed"):
    order_id: int
    email: str
    skus: list[str]
    total_cents: int


if __name__ == "__main__":
    order = OrderPlaced(order_id=7, email="ada@example.com", skus=["tea", "pot"], total_cents=2450)
    with Bus.from_yaml(Path(__file__).with_name("messenger.yaml")) as bus:
        print(f"Placed order {order.order_id} [{bus.dispatch(order).id}]")
