"""What processes share through the store: the cache, locks, rate limits and unique keys."""
