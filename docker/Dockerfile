# A worker for the example shop. For your own, copy your code and config in place of the shop's.
FROM python:3.15-slim

COPY pyproject.toml README.md /src/
COPY messenger /src/messenger
COPY transports /src/transports
RUN pip install --no-cache-dir /src \
    && useradd --create-home worker \
    && install --directory --owner worker /app

WORKDIR /app
COPY config config
COPY examples examples
USER worker

# The exec form, so that SIGTERM reaches the worker and it finishes what it is running.
ENTRYPOINT ["messenger"]
CMD ["consume"]
