name: billing
handlers: [payments]
transports:
  events:
    dsn: ${MESSENGER_DSN:-amqp://guest:guest@localhost/%2f}
    retry_strategy: {max_retries: 5, delay: 500ms}
    options:
      exchange: {name: company.events, type: topic}
      queues:
        billing.orders: {binding_keys: [shop.order_placed, warehouse.order_shipped]}
