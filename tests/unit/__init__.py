"""One piece at a time, in the test's own process."""
