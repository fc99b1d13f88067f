"""Suggesting the scores of a nearly identical record. `docs/cache.md` describes the method.

`space` turns records into points, `index` finds their neighbours, and `vote` works out which answer
the neighbours suggest.
"""
