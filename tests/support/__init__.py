"""Servers, processes and projects for the tests."""
