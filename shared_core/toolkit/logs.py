"""For tools: the format of the log."""

from shared_core.system.logs import TextFormatter

__all__ = ["TextFormatter"]
