"""One message succeeds, one succeeds after retries, and one is parked, listed and replayed."""

import os
import subprocess
import sys
from decimal import Decimal

from examples.shop.messages import BookShipment, ChargeCard, SendReceipt
from messenger import Bus, MessengerError


def say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def messenger(*arguments: str, **environment: str) -> None:
    print(f"$ messenger {' '.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "messenger", *arguments]
    if status := subprocess.call(command, env={**os.environ, **environment}):
        sys.exit(status)


def main() -> None:
    say("The shop takes an order and dispatches three messages.")
    with Bus.from_yaml("config/messenger.yaml") as bus:
        bus.dispatch(SendReceipt(order_id=7, email="ada@example.com"))
        bus.dispatch(ChargeCard(order_id=7, amount=Decimal("24.50")))
        shipment = bus.dispatch(BookShipment(order_id=7))
    messenger("stats")

    say("A worker handles them. The bank fails twice, and the carrier is down.")
    messenger("consume", "--stop-when-empty", CARRIER="down")

    say("The shipment has run out of retries, so it is parked.")
    messenger("failed", "show")
    messenger("failed", "show", shipment.id)

    say("The carrier is back. Replay it.")
    messenger("failed", "retry", shipment.id)
    messenger("consume", "--stop-when-empty")
    messenger("stats")


if __name__ == "__main__":
    try:
        main()
    except MessengerError as error:
        sys.exit(f"Error: {error}")
