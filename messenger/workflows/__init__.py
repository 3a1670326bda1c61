"""Chains and batches: planning them, sending each part in its turn, and keeping count."""
