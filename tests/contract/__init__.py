"""Suites that every upstream type, dialect and simulator must pass."""
