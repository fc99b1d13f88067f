"""Reusing the scores of a nearly identical record. `docs/cache.md` describes the method.

`space` turns records into points, `index` finds their neighbours, `vote` works out which answer the
neighbours suggest, and `error_budget` (the guard) decides which suggestions to accept. `stage` runs
these steps in order.
"""
