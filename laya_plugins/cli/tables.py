"""Printing a report: its figures, and then a table for each of its lists."""

import json
from collections.abc import Mapping
from typing import Any


def show(report: Mapping[str, Any], as_json: bool, most_rows: int = 20) -> None:
    if as_json:
        print(json.dumps(report, ensure_ascii=False))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False, markup=False, emoji=False)
    part: Any
    figures = {key: value for key, value in report.items() if not isinstance(value, list | dict)}
    for title, part in [
        ("", figures),
        *((k, v) for k, v in report.items() if k not in figures and v),
    ]:
        listed = isinstance(part, list)
        table = Table(
            *map(_words, part[0] if listed else ()), box=None, show_header=listed, pad_edge=False
        )
        rows = (
            [row.values() for row in part] if listed else [(_words(k), v) for k, v in part.items()]
        )
        for row in rows[:most_rows]:
            table.add_row(*(Text(_cell(value)) for value in row))
        if title:
            more = f" (the first {most_rows}; --json has all)" if len(rows) > most_rows else ""
            console.print(f"\n{_words(title).capitalize()}{more}", style="bold")
        console.print(table)


def _words(key: str) -> str:
    return key.replace("_", " ")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    text = "none" if value is None else str(value)
    return text if text.isprintable() else repr(text)
