name: shop
messages: [orders]
transports:
  events:
    dsn: ${MESSENGER_DSN:-amqp://guest:guest@localhost/%2f}
    options:
      exchange: {name: company.events, type: topic}
      queues: [] # The shop only publishes.
routing:
  shop.order_placed: events
