"""Waiting for what happens in the background."""

import time


def until(condition, seconds=180):
    """Wait for a condition. The limit only ends a hang, so it allows for a very busy machine."""
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition was not met in time"
        time.sleep(0.02)
