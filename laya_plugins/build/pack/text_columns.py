"""Which columns a transformer reads: one text, several that are joined, or a pair."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from laya_plugins.errors import UsageError
from shared_core.api.errors import suggest
from shared_core.toolkit.models import tokens


class TextColumns(NamedTuple):
    joined: tuple[str, ...]
    pair: str | None = None

    @classmethod
    def parse(cls, text: str | Sequence[str], columns: Collection[str]) -> "TextColumns":
        """Read the argument `text`: "subject+body" is joined, and two items are a pair."""
        first, *others = [text] if isinstance(text, str) else text
        if len(others) > 1:
            raise UsageError("give --text once, or twice for a pair; to join columns, write a+b")
        parts = [first] if first in columns else [part.strip() for part in first.split("+")]
        parsed = cls(tuple(parts), *others)
        for name in (name for name in parsed.names if name not in columns):
            raise UsageError(f"--text: the data has no column {name!r}; {suggest(name, columns)}")
        if len(set(parsed.names)) < len(parsed.names):
            raise UsageError("--text names a column twice; name each once")
        return parsed

    @property
    def names(self) -> list[str]:
        return [*self.joined, *filter(None, [self.pair])]

    @property
    def keys(self) -> dict[str, Any]:
        """The manifest keys of the first column's feature."""
        keys = {"join": list(self.joined[1:]), "pair": self.pair}
        return {key: value for key, value in keys.items() if value}

    def inputs(self, texts: dict[str, list[str]]) -> list[tokens.TextInput]:
        """Return what the model reads of each row, given each column's texts."""
        rows = zip(*(texts[name] for name in self.joined), strict=True)
        first = [" ".join(part for part in row if part) for row in rows]
        return [*zip(first, texts[self.pair], strict=True)] if self.pair else [*first]
