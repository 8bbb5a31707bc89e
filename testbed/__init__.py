"""What the tests, the scripts and the benchmark start: the real command, scripted upstreams, simulators, a browser."""
