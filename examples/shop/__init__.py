"""A small shop. `make demo` runs it with config/messenger.yaml."""
