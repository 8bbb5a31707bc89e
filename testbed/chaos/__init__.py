"""Mixed traffic through faults, kills and accidents, on one gateway or on a cluster."""
