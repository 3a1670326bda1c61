# For development: the passwords are well known, so every port is bound to loopback.
name: messenger

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # The node keeps its data under its host name.
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:15672:15672
    volumes:
      - rabbitmq:/var/lib/rabbitmq
    healthcheck:
      # Not as root, which could create the Erlang cookie before the server does and lock it out.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]
      interval: 5s
      timeout: 10s
      retries: 20

  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, 'yes', --appendfsync, always, --maxmemory-policy, noeviction]
    ports:
      - 127.0.0.1:6379:6379
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: messenger
      POSTGRES_PASSWORD: messenger
    ports:
      - 127.0.0.1:5432:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --username, messenger]
      interval: 5s

  worker: &worker
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      MESSENGER_DSN: amqp://guest:guest@rabbitmq/%2f
    depends_on:
      rabbitmq:
        condition: service_healthy
    init: true
    restart: unless-stopped
    stop_grace_period: 30s

  # examples/microservices. They start only when named.
  warehouse:
    <<: *worker
    profiles: [microservices]
    working_dir: /app/examples/microservices/warehouse

  billing:
    <<: *worker
    profiles: [microservices]
    working_dir: /app/examples/microservices/billing

  shop:
    <<: *worker
    profiles: [microservices]
    entrypoint: [python, examples/microservices/shop/orders.py]
    restart: 'no'

volumes:
  rabbitmq:
  redis:
  postgres:
