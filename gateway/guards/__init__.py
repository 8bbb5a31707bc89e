"""Looks at what a request would send, and keeps it private, blocks it or notes it."""
