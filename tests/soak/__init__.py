"""The soak run: many messages through private servers, while workers, broker and links fail."""
