"""Answering with approximate scores, within a budget. `docs/cache.md` describes the method.

A *suggester* (`similar` or `learned`) proposes scores for each record that the exact cache missed.
`error_budget` (the guard) decides which suggestions to accept and which to audit, and `stage` runs
the steps in order.
"""
