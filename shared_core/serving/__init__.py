"""What every platform needs around a runtime: request limits, routing and dynamic batching."""
