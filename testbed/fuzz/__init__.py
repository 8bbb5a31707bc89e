"""A fuzzer for the parsers that this project wrote. docs/internals/testing.md says how to run it."""
