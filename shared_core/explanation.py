"""Pickles written by the first release name this module. The code is in `shared_core.api`."""

from shared_core.api.explanation import Check, Counterfactual, Explanation, Verdict

__all__ = ["Check", "Counterfactual", "Explanation", "Verdict"]
