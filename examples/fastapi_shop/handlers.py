from models import Order, sessions
from sqlalchemy import update

from messenger import Message, Ref, handler
from messenger.contrib.sqlalchemy import Transactional


class OrderPlaced(Message, name="shop.order_placed"):
    order: Ref[Order]


class OrderViewed(Message, name="shop.order_viewed"):
    order_id: int


@handler(middleware=[Transactional(sessions)])  # It commits the change, once.
async def confirm_order(message: OrderPlaced) -> None:
    message.order.status = "confirmed"


@handler
async def count_view(message: OrderViewed) -> None:
    async with sessions.begin() as session:
        await session.execute(
            update(Order).where(Order.id == message.order_id).values(views=Order.views + 1)
        )
