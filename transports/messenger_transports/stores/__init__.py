"""The backends of the `Store` port."""
