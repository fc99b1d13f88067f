"""For tools: reading a trace."""

from shared_core.audit import chain, encryption
from shared_core.audit.chain import Dropped, Header, ListChange, Seal
from shared_core.audit.entries import Entry
from shared_core.audit.sensitive import redacted_value, sensitive_names
from shared_core.runtime.history import BUNDLES

__all__ = [
    "BUNDLES",
    "Dropped",
    "Entry",
    "Header",
    "ListChange",
    "Seal",
    "chain",
    "encryption",
    "redacted_value",
    "sensitive_names",
]
