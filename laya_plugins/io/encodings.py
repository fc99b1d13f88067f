"""Detecting a file's text encoding."""

import codecs
import logging
import re

from laya_plugins.errors import UsageError

log = logging.getLogger("laya_plugins")

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COMMON_ENCODINGS = ("cp1252", "gb18030")
_WEIGHTS = dict.fromkeys(_COMMON_ENCODINGS, 3.0) | {"cp1254": 1.5, "cp1250": 1}
_WEIGHTS |= dict.fromkeys(["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8-r", "cp850"], 1)
_WEIGHTS |= dict.fromkeys(["mac-roman", "cp932", "euc_jp", "cp949", "big5"], 1)
"""Multipliers for chardet's confidence in each encoding.

The uncommon ones are never chosen. They are listed so that chardet does not mistake them for one
of the two common ones.
"""
_NON_ASCII_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*[\x80-\xff][\x40-\xff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def detect(head: bytes, requested: str | None) -> str:
    """Return the encoding of a file that begins with `head`.

    A byte order mark takes precedence, then `requested`, then a guess. Raises `UsageError` if
    `requested` is unknown or no guess can be made.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if requested:
        try:
            b"".decode(requested)
            return codecs.lookup(requested).name
        except LookupError:
            raise UsageError(
                f"--encoding: {requested!r} is unknown; try utf-8, cp1252 or gbk"
            ) from None
    if head.count(0) > len(head) / 5:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if len(_UNDECODED.findall(text)) <= sum(not char.isascii() for char in text) / 10:
        return "utf-8"  # with at most a few damaged rows, which are reported by line
    # Digits and commas are the same in every encoding, so only non-ASCII words are evidence.
    words = b" ".join(dict.fromkeys(_NON_ASCII_WORD.findall(head)))
    encoding = _guess(words)
    log.warning("the file is not UTF-8, and is read as %s; if it is not, use --encoding", encoding)
    return encoding


def has_undecoded_bytes(text: str) -> bool:
    """Return whether `text` contains bytes that could not be decoded."""
    return not text.isascii() and _UNDECODED.search(text) is not None


def _guess(sample: bytes) -> str:
    """Guess between the common encodings. A file in any other encoding needs `--encoding`."""
    import chardet

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_WEIGHTS)
    scores = {codecs.lookup(g["encoding"]).name: g["confidence"] for g in guesses if g["encoding"]}
    best = max(scores, key=lambda name: scores[name] * _WEIGHTS.get(name, 1), default="")
    if best not in _COMMON_ENCODINGS:
        raise UsageError(
            "the file is not UTF-8, and its encoding could not be detected; "
            "name it with --encoding, such as cp1252, cp1251, gbk or shift_jis"
        )
    return best
