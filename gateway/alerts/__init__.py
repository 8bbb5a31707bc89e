"""Alerts. A fault that any gateway sees becomes one event, and each event goes once to each receiver."""
