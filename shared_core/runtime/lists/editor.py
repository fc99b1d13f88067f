"""Checks an operator's changes to a live list against the bundle, and then stores them."""

from collections.abc import Iterable
from typing import Any

from shared_core.api.errors import InvalidInput, show, suggest
from shared_core.runtime.lists.changes import Change
from shared_core.runtime.lists.live_lists import LiveLists, iso_time
from shared_core.stages.parse import scalars
from shared_core.stages.rules.lists import COMMENT, warn_about_ip_ranges
from shared_core.stages.rules.policy import Policy

Entries = str | int | Iterable[str | int]

MAX_CHARS = 1000
MAX_SECONDS = 100 * 365 * 86_400


class ListEditor:
    """One live list. Every method raises `InvalidInput` for a mistake, and then changes nothing."""

    def __init__(self, lists: LiveLists | None, policy: Policy, name: str) -> None:
        names = policy.live.slots.lists if policy.live else []
        if not (lists and policy.live and (name := name.removeprefix("@")) in names):
            is_unmarked = name in policy.lists.entries or not names
            remedy = "name it in the manifest's live_lists, and read it in a rule"
            raise InvalidInput(
                f"no live list {show(name)}; {remedy if is_unmarked else suggest(name, names)}"
            )
        self._lists, self._name, self._matcher = lists, name, policy.live
        self._file = policy.lists

    def add(self, entries: Entries, expires_in: float | None, reason: str) -> None:
        texts, now = _texts(entries), self._lists.clock()
        if expires_in is not None and not 0 < expires_in <= MAX_SECONDS:
            raise InvalidInput(
                f"the expiry is {show(expires_in)} seconds; give 100 years at most, and more than 0"
            )
        for text in filter(COMMENT.search, texts):
            raise InvalidInput(f"{show(text)} ends in a comment; give that as the reason instead")
        if not self._file.is_read_as_addresses(self._name):
            warn_about_ip_ranges(f"@{self._name}", dict(enumerate(texts, start=1)))
        for entry, problem in self._matcher.problems(self._name, texts).items():
            raise InvalidInput(f"the rules cannot read {show(entry)} in @{self._name}: {problem}")
        expires_at, reason = expires_in and now + expires_in, _checked_reason(reason)
        self._lists.write(
            [Change(self._name, text, now, False, expires_at, reason) for text in texts]
        )

    def remove(self, entries: Entries, reason: str) -> None:
        texts, live = _texts(entries), {change.entry for change in self._lists.read(self._name)}
        for text in (text for text in texts if text not in live):
            in_file = text in self._file.values(self._name)
            remedy = (
                "it is in the list's file, so change the bundle"
                if in_file
                else "check how it was written"
            )
            raise InvalidInput(f"{show(text)} is not a live entry of @{self._name}; {remedy}")
        now, reason = self._lists.clock(), _checked_reason(reason)
        self._lists.write([Change(self._name, text, now, True, None, reason) for text in texts])

    def entries(self) -> list[dict[str, Any]]:
        return [
            {
                "entry": change.entry,
                "added": iso_time(change.time),
                "expires": change.expires_at and iso_time(change.expires_at),
                "reason": change.reason,
            }
            for change in self._lists.read(self._name)
        ]


def _texts(entries: Entries) -> list[str]:
    texts = []
    for entry in (
        entries
        if isinstance(entries, Iterable) and not isinstance(entries, str | bytes)
        else [entries]
    ):
        try:
            texts.append(text := scalars.to_name(entry).strip())
        except (TypeError, ValueError):
            raise InvalidInput(f"the entry {show(entry)} is neither text nor a number") from None
        if not (0 < len(text) <= MAX_CHARS and text.isprintable()):
            raise InvalidInput(
                f"the entry {show(entry)} must have 1 to {MAX_CHARS:,} characters, and no line "
                "break or invisible one"
            )
    return list(dict.fromkeys(texts))


def _checked_reason(reason: str) -> str:
    if not isinstance(reason, str) or len(reason) > MAX_CHARS:
        raise InvalidInput(f"give a reason of at most {MAX_CHARS:,} characters")
    return reason.encode(errors="replace").decode()
