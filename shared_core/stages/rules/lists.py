"""List files, which rules read as `@name`."""

import contextlib
import ipaddress
import logging
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shared_core.api.errors import show
from shared_core.bundle.folder import Folder
from shared_core.stages.rules.tree import RuleError

log = logging.getLogger("laya_plugins")

Item = TypeVar("Item")

_COMMENT = re.compile(r"(\s#\s+[^\W\d]|(\s\s|\t)\s*#).*")
"""After two spaces or a tab; or between single spaces and before a word, unlike in `flat # 5`."""


class Lists:
    """The lists that a bundle's rules have read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._sets: dict[tuple[str, Hashable], frozenset[Any]] = {}
        self.entries: dict[str, dict[int, str]] = {}
        """Of each list, by line, as they are written."""

    def read(self, name: str, convert: Callable[[str], Item]) -> frozenset[Item]:
        """Each entry of a list, converted. Rules that read it in the same way share the result."""
        if (name, convert) not in self._sets:
            file = self._find(name)
            if name not in self.entries:
                lines = map(str.strip, self._folder.text(file, f"@{name}").split("\n"))
                numbered = enumerate(lines, start=1)
                self.entries[name] = {
                    n: e for n, e in numbered if e and not f"{e} ".startswith("# ")
                }
                _warn_of_ranges(file, self.entries[name])
                _warn_of_hashes(file, self.entries[name])
            items = set()
            for number, entry in self.entries[name].items():
                try:
                    items.add(convert(_COMMENT.sub("", entry) if "#" in entry else entry))
                except RuleError as error:
                    raise RuleError(f"{file}:{number}: {error}") from None
                except ValueError:
                    found = f"{file}:{number} has {show(entry)}"
                    raise RuleError(f"{found}; expected one number on each line") from None
            self._sets[name, convert] = frozenset(items)
        return self._sets[name, convert]

    def name_of(self, entries: frozenset[Any]) -> str:
        return next(name for (name, _), own in self._sets.items() if own == entries)

    def _find(self, name: str) -> str:
        for file in (f"lists/{name}.txt", f"{name}.txt"):
            if self._folder.has(file):
                return file
        raise RuleError(f"@{name} has no file; add lists/{name}.txt, with one entry on each line")


def _warn_of_ranges(file: str, entries: dict[int, str]) -> None:
    for number, entry in entries.items():
        if "/" in entry:
            with contextlib.suppress(ValueError):
                network = ipaddress.ip_network(_COMMENT.sub("", entry), strict=False)
                log.warning(
                    "%s:%d: %s is a range, and an entry matches only its own text, so no address "
                    "in it will match; list the addresses, or use starts_with",
                    file,
                    number,
                    network,
                )
                return


def _warn_of_hashes(file: str, entries: dict[int, str]) -> None:
    for number, entry in entries.items():
        if " #" in entry and not _COMMENT.search(entry):
            log.warning(
                "%s:%d: all of %s is taken as the entry; for a comment, put two spaces before #",
                file,
                number,
                show(entry),
            )
            return
