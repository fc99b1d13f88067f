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
_WESTERN = set("àáâãäåæçèéêëìíîïñòóôõöøùúûüßœÀÁÂÃÄÅÆÇÈÉÊÍÎÑÓÔÕÖØÚÜŒ€£¥°§©®™«»¿¡–—‘’“”„…•·´×\xa0")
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
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    broken = len(_UNDECODED.findall(as_utf8))
    if broken <= sum(not char.isascii() for char in as_utf8) / 10:  # at most a few damaged rows
        return "utf-8"
    fitting = [
        name for name, fits in (("gb18030", _is_chinese), ("cp1252", _is_western)) if fits(head)
    ]
    if len(fitting) != 1:
        raise UsageError(
            "the file is not UTF-8, and its encoding cannot be told; "
            "name it with --encoding, such as cp1252, cp1251, gbk or shift_jis"
        )
    log.warning("the file is not UTF-8, and is read as %s; if it is not, use --encoding", *fitting)
    return fitting[0]


def is_damaged(text: str) -> bool:
    """Whether some of a text's bytes did not decode."""
    return not text.isascii() and _UNDECODED.search(text) is not None


def _is_chinese(head: bytes) -> bool:
    """Nearly all of real Chinese is in GB 2312's first level, or is punctuation."""
    try:
        text = codecs.getincrementaldecoder("gb18030")().decode(head)
    except UnicodeDecodeError:
        return False
    pairs = [char.encode("gb18030") for char in text if not char.isascii()]
    common = sum((0xB0 <= p[0] <= 0xD7 or 0xA1 <= p[0] <= 0xA3) and p[1] >= 0xA1 for p in pairs)
    return common >= 0.9 * len(pairs)


def _is_western(head: bytes) -> bool:
    """Accents stand alone or in pairs among plain letters."""
    text = head.decode("cp1252", "replace")
    return {c for c in text if not c.isascii()} <= _WESTERN and not re.search(
        rb"[\xc0-\xff]{3}", head
    )
