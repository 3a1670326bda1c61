"""A chain: four steps that publish a podcast episode."""
