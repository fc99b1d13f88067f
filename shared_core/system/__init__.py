"""Threads, forks, timeouts, CPUs and the connection to Redis."""
