"""The record of every request, in SQLite."""
