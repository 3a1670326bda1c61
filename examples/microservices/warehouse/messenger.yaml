name: warehouse
handlers: [stock]
transports:
  events:
    dsn: ${MESSENGER_DSN:-amqp://guest:guest@localhost/%2f}
    options:
      exchange: {name: company.events, type: topic}
      queues:
        warehouse.orders: {binding_keys: [shop.order_placed]}
routing:
  warehouse.order_shipped: events
