"""The worker: it fetches deliveries, runs their handlers and settles the outcomes."""
