"""Answers a request from the log, where an identical one was answered before."""
