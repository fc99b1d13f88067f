"""What every platform needs around a runtime: limits, routing, and many requests as one batch."""
