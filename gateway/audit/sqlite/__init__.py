"""The audit log in SQLite. No other folder imports the driver or holds SQLite's queries."""
