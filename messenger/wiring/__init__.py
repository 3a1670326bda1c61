"""From settings to running parts: the only place that knows them all."""
