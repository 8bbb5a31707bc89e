"""Helpers that only the tests need."""
