"""Queues in a table. `transport` holds the logic; a module for each database holds its dialect."""
