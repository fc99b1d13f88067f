"""Reusing the scores of a record that is nearly the same. `docs/cache.md` has the method.

`space` makes records into points, `index` finds their neighbours, `evidence` says what those
suggest, and `guard` decides which suggestions to take. `stage` puts them in that order.
"""
