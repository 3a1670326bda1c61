name: ${BENCH_NAME}
handlers: [with_messenger]
transports:
  orders:
    dsn: ${MESSENGER_BENCH_AMQP_URL:-amqp://guest:guest@localhost/%2f}
    options:
      queue_type: ${BENCH_QUEUE_TYPE:-quorum}
routing:
  '*': orders
