"""The record of every request, and the store that keeps it."""
