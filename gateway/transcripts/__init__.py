"""Logged requests and conversations as people read them, in `gateway show` and the dashboard."""
