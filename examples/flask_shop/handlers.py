from messenger import Message, handler


class SendReceipt(Message, name="shop.send_receipt"):
    email: str


class CountVisit(Message, name="shop.count_visit"):
    path: str


@handler
def send_receipt(message: SendReceipt) -> None:
    print(f"Receipt sent to {message.email}")


@handler
def count_visit(message: CountVisit) -> None:
    print(f"Counted a visit to {message.path}", flush=True)
