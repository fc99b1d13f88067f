"""Pickles written by the first release name this module. The code is in `shared_core.api`."""

from shared_core.api.decision import Decision, Decisions

__all__ = ["Decision", "Decisions"]
