"""List files, which rules read as `@name`."""

import contextlib
import ipaddress
import logging
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shared_core.api.errors import show
from shared_core.bundle.folder import Folder
from shared_core.stages.parse.addresses import range_of
from shared_core.stages.rules.tables import Table, read_table
from shared_core.stages.rules.tree import RuleError

log = logging.getLogger("laya_plugins")

Item = TypeVar("Item")

COMMENT = re.compile(r"(\s#\s+[^\W\d]|(?<!\s)(\s\s|\t)\s*#).*")
"""A trailing comment in a list file.

Its `#` follows two spaces or a tab, or else stands between spaces and before a word. An entry such
as `flat # 5` therefore has no comment.
"""


class Lists:
    """Loads and caches the list files that a bundle's rules read."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._sets: dict[tuple[str, Hashable], frozenset[Any]] = {}
        self.entries: dict[str, dict[int, str]] = {}
        """For each list, its entries as written, by line number."""
        self.tables: dict[str, Table] = {}

    def read(
        self, name: str, convert: Callable[[str], Item], expected: str = "one number"
    ) -> frozenset[Item]:
        """Return a list's converted entries. Calls with the same `convert` share one result.

        `expected` describes what `convert` accepts.

        Raises:
            RuleError: The file does not exist, or an entry cannot be converted.
        """
        if (name, convert) not in self._sets:
            file = self._find_file(name)
            if name not in self.entries:
                lines = map(str.strip, self._folder.text(file, f"@{name}").split("\n"))
                numbered = enumerate(lines, start=1)
                self.entries[name] = {
                    n: e for n, e in numbered if e and not f"{e} ".startswith("# ")
                }
                _warn_about_unclear_comments(file, self.entries[name])
            if convert is not range_of:
                warn_about_ip_ranges(file, self.entries[name])
            items = set()
            for line_number, entry in self.entries[name].items():
                try:
                    items.add(convert(COMMENT.sub("", entry) if "#" in entry else entry))
                except RuleError as error:
                    raise RuleError(f"{file}:{line_number}: {error}") from None
                except ValueError:
                    description = f"{file}:{line_number} has {show(entry)}"
                    raise RuleError(f"{description}; expected {expected} on each line") from None
            self._sets[name, convert] = frozenset(items)
        return self._sets[name, convert]

    def table(self, name: str) -> Table:
        """Return the table in a CSV file. Raises `RuleError` if it is absent or invalid."""
        if name not in self.tables:
            file = self._find_file(name, "csv", "a header and then a key and a value")
            self.tables[name] = read_table(file, self._folder.text(file, f"@{name}"))
        return self.tables[name]

    def values(self, name: str) -> list[str]:
        """Return the entries of a list that has been read, or the keys of such a table."""
        keys = [row.key for row in self.tables[name].rows] if name in self.tables else []
        return [COMMENT.sub("", entry) for entry in self.entries.get(name, {}).values()] + keys

    def is_read_as_addresses(self, name: str) -> bool:
        return (name, range_of) in self._sets

    def name_of(self, entries: frozenset[Any]) -> str:
        """Return the name of the list for which `read` returned these entries."""
        return next(name for (name, _), items in self._sets.items() if items == entries)

    def _find_file(self, name: str, suffix: str = "txt", line: str = "one entry") -> str:
        for file in (f"lists/{name}.{suffix}", f"{name}.{suffix}"):
            if self._folder.has(file):
                return file
        raise RuleError(f"@{name} has no file; add lists/{name}.{suffix}, with {line} on each line")


def warn_about_ip_ranges(file: str, entries: dict[int, str]) -> None:
    for line_number, entry in entries.items():
        if "/" in entry:
            with contextlib.suppress(ValueError):
                network = ipaddress.ip_network(COMMENT.sub("", entry), strict=False)
                log.warning(
                    "%s:%d: %s is a range, and an entry matches only its own text, so no address "
                    'in it will match; give the feature `type = "ip"`',
                    file,
                    line_number,
                    network,
                )
                return


def _warn_about_unclear_comments(file: str, entries: dict[int, str]) -> None:
    for line_number, entry in entries.items():
        if " #" in entry and not COMMENT.search(entry):
            log.warning(
                "%s:%d: all of %s is taken as the entry; for a comment, put two spaces before #",
                file,
                line_number,
                show(entry),
            )
            return
