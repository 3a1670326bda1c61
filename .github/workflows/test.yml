name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  containers:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Install the servers that tests start for themselves
        run: |
          sudo apt-get update
          sudo apt-get install -y rabbitmq-server redis-server pgbouncer beanstalkd \
            php-{cli,xml,amqp,redis} php-symfony-{messenger,amqp-messenger,redis-messenger} \
            php-symfony-{serializer,property-access,event-dispatcher}
      - run: make test-containers
