name: fastapi_shop
handlers: [handlers]
outbox: sqlite:///shop.db  # The database in models.py.

transports:
  async: ${MESSENGER_DSN:-sqlite:///var/messenger.db}
  later: deferred://

routing:
  shop.order_placed: async
  shop.order_viewed: later
