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
_USUAL = ("cp1252", "gb18030")
_WEIGHTS = dict.fromkeys(_USUAL, 3.0) | {"cp1254": 1.5, "cp1250": 1}
_WEIGHTS |= dict.fromkeys(["cp1251", "cp1253", "cp1255", "cp1256", "cp874", "koi8-r", "cp850"], 1)
_WEIGHTS |= dict.fromkeys(["mac-roman", "cp932", "euc_jp", "cp949", "big5"], 1)
"""For chardet's confidence. The others are here so as not to pass for the usual two."""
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
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if len(_UNDECODED.findall(text)) <= sum(not char.isascii() for char in text) / 10:
        return "utf-8"  # with at most a few damaged rows, which are reported by line
    words = b" ".join(dict.fromkeys(_WORD.findall(head)))  # digits and commas tell nothing
    encoding = _guess(words)
    log.warning("the file is not UTF-8, and is read as %s; if it is not, use --encoding", encoding)
    return encoding


def is_damaged(text: str) -> bool:
    """Whether some of a text's bytes did not decode."""
    return not text.isascii() and _UNDECODED.search(text) is not None


def _guess(sample: bytes) -> str:
    """One of the usual encodings. A file in any other needs `--encoding`."""
    import chardet

    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_WEIGHTS)
    scores = {codecs.lookup(g["encoding"]).name: g["confidence"] for g in guesses if g["encoding"]}
    best = max(scores, key=lambda name: scores[name] * _WEIGHTS.get(name, 1), default="")
    if best not in _USUAL:
        raise UsageError(
            "the file is not UTF-8, and its encoding cannot be told; "
            "name it with --encoding, such as cp1252, cp1251, gbk or shift_jis"
        )
    return best
