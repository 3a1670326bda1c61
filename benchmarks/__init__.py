"""Messenger beside its peers, on real servers. See README.md in this folder."""
