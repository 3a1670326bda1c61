"""In this folder, with fastapi, uvicorn, SQLAlchemy and aiosqlite installed:

messenger setup
uvicorn app:app
messenger consume
curl localhost:8000/orders --json '{"email": "ada@example.com", "quantity": 2}'
curl localhost:8000/orders/1
"""

from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from handlers import OrderPlaced, OrderViewed
from models import Base, Order, engine, sessions
from pydantic import BaseModel, PositiveInt

from messenger import Bus
from messenger.contrib.asgi import DeferredMiddleware

IN_STOCK = 10


class OrderForm(BaseModel):
    email: str
    quantity: PositiveInt


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield
    await engine.dispose()


bus = Bus.from_yaml()
app = FastAPI(lifespan=lifespan)
app.add_middleware(DeferredMiddleware)


@app.post("/orders", status_code=201)
async def place_order(form: OrderForm):
    async with sessions.begin() as session:
        session.add(order := Order(**form.model_dump()))
        await session.flush()
        await bus.adispatch(OrderPlaced(order=order), transaction=session)
        if order.quantity > IN_STOCK:  # This takes back both the order and the message.
            raise HTTPException(400, "We have too few.")
    return order


@app.get("/orders/{id}")
async def show_order(id: int):
    async with sessions() as session:
        if (order := await session.get(Order, id)) is None:
            raise HTTPException(404)
    await bus.adispatch(OrderViewed(order_id=id))  # Handled in this process, after the response.
    return order
