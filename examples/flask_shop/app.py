"""Run `flask run` and `messenger consume` in this folder, then:

curl localhost:5000/orders -d email=ada@example.com
"""

from flask import Flask, request
from handlers import CountVisit, SendReceipt

from messenger import Bus
from messenger.contrib.wsgi import DeferredMiddleware

bus = Bus.from_yaml()
app = Flask(__name__)
app.wsgi_app = DeferredMiddleware(app.wsgi_app)


@app.post("/orders")
def place_order():
    receipt = bus.dispatch(SendReceipt(email=request.form["email"]))  # For a worker.
    bus.dispatch(CountVisit(path=request.path))  # For this process, after the response.
    return {"receipt": receipt.id}, 202
