"""Stand-ins for the services that cannot run in a test."""
