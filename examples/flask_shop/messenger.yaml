name: flask_shop
handlers: [handlers]

transports:
  async: ${MESSENGER_DSN:-sqlite:///var/messenger.db}
  later: deferred://

routing:
  handlers.SendReceipt: async
  handlers.CountVisit: later
