"""Writing values as a table's cells, so that a spreadsheet shows text as text."""

import json
from typing import Any


def as_text_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{value}" if is_formula else value


def as_text(value: Any) -> str | None:
    """Return a value for a column of text: a string as it is, and anything else as JSON."""
    text = value if value is None or isinstance(value, str) else json.dumps(value, default=str)
    return text and text.encode(errors="replace").decode()
