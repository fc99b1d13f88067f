"""Printing a command's report, as JSON or as tables."""

import json
import sys
from collections.abc import Mapping
from typing import Any


def show(report: Mapping[str, Any], as_json: bool, max_rows: int = 20) -> None:
    """Print the report's single values, and then a table for each list or dict in it.

    Each table is cut to `max_rows`. With `as_json`, the whole report is printed as JSON instead.
    """
    if as_json:
        print(json.dumps(report, ensure_ascii=False))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    width = None if sys.stdout.isatty() else 1000  # so that no cell is cut short in a pipe
    console = Console(highlight=False, markup=False, emoji=False, width=width)
    part: Any
    figures = {key: value for key, value in report.items() if not isinstance(value, list | dict)}
    for title, part in [
        ("", figures),
        *((k, v) for k, v in report.items() if k not in figures and v),
    ]:
        is_list = isinstance(part, list)
        table = Table(
            *map(_words, part[0] if is_list else ()), box=None, show_header=is_list, pad_edge=False
        )
        rows = (
            [row.values() for row in part] if is_list else [(_words(k), v) for k, v in part.items()]
        )
        for row in rows[:max_rows]:
            table.add_row(*(Text(_cell(value)) for value in row))
        if title:
            more = f" (the first {max_rows}; --json has all)" if len(rows) > max_rows else ""
            console.print(f"\n{_words(title).capitalize()}{more}", style="bold")
        console.print(table)


def _words(key: str) -> str:
    return key.replace("_", " ")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    text = "none" if value is None else str(value)
    return text if text.isprintable() else repr(text)
