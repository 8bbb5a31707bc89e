"""A fuzzer for the parsers that this project wrote. docs/internals/fuzzing.md says how to run it."""
