"""Which encoding a file is in."""

import codecs
import logging
import re

from laya_plugins.errors import UsageError

log = logging.getLogger("laya_plugins")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LOOK_ALIKES = ("cp1251", "cp932", "cp949", "big5")
"""These could pass for the encodings that are read unasked. A file in one must be named so."""
_WORD = re.compile(rb"[A-Za-z]*[\x80-\xff][\x40-\xff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def detect(head: bytes, chosen: str | None) -> str:
    """The encoding of a file that begins with `head`."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if chosen:
        try:
            b"".decode(chosen)
            return codecs.lookup(chosen).name
        except LookupError:
            raise UsageError(
                f"--encoding: {chosen!r} is unknown; try utf-8, cp1252 or gbk"
            ) from None
    if head.count(0) > len(head) / 5:
        return _guess(head, "utf-16-le", "utf-16-be")
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if len(_UNDECODED.findall(text)) <= sum(not char.isascii() for char in text) / 10:
        return "utf-8"  # with at most a few damaged rows, which are reported by line
    words = b" ".join(dict.fromkeys(_WORD.findall(head)))  # digits and commas tell nothing
    encoding = _guess(words, "cp1252", "gb18030")
    log.warning("the file is not UTF-8, and is read as %s; if it is not, use --encoding", encoding)
    return encoding


def is_damaged(text: str) -> bool:
    """Whether some of a text's bytes did not decode."""
    return not text.isascii() and _UNDECODED.search(text) is not None


def _guess(sample: bytes, *usual: str) -> str:
    """One of the `usual` encodings, unless a look-alike fits twice as well."""
    import chardet

    candidates = [*usual, *_LOOK_ALIKES]
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=candidates)
    scores = {codecs.lookup(g["encoding"]).name: g["confidence"] for g in guesses if g["encoding"]}
    best = max(scores, key=lambda name: scores[name] * (2 if name in usual else 1), default="")
    if best not in usual:
        raise UsageError(
            "the file is not UTF-8, and its encoding cannot be told; "
            "name it with --encoding, such as cp1252, cp1251, gbk or shift_jis"
        )
    return best
