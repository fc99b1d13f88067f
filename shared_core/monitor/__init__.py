"""Metrics and drift. Requests only add to arrays, and the rest is computed when they are read."""
