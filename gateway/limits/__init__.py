"""Rates, concurrency and budgets, for keys, teams and end users."""
