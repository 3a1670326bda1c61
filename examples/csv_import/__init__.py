"""A batch: importing 10,000 rows, with progress and cancelling."""
