"""Finding handlers, filling their parameters and running them."""
