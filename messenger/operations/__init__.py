"""What the person on call works with: remote control, statistics, metrics, health and traces."""
