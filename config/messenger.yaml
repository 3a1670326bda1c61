# yaml-language-server: $schema=messenger.schema.json
name: ${SHOP_NAME:-shop}
handlers: [examples.shop.handlers]

transports:
  async:
    dsn: ${MESSENGER_DSN:-sqlite:///var/shop.db}
    # Short, to keep the demo moving. The default first delay is 1s.
    retry_strategy: {max_retries: 3, delay: 250ms, multiplier: 2}

routing:
  examples.shop.messages.*: async
