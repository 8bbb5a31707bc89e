"""What the tests, the scripts and the benchmark start: the real command, the servers around it, fuzzing and chaos."""
