"""The lines of a trace, and what is wrong with the chain that binds them."""

import gzip
import hmac
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from laya_plugins.errors import UsageError
from shared_core.toolkit.traces import Dropped, Entry, Header, Seal, chain

Line = Header | Entry | Dropped | Seal
_decode = msgspec.json.Decoder(Line).decode


class Place(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line}"


def files_of(trace: Path) -> list[Path]:
    """A file, or those of a folder, oldest first."""
    files = sorted(trace.glob(chain.PATTERN)) if trace.is_dir() else [trace]
    if not files or not files[0].exists():
        raise UsageError(f"there is no trace at {trace}; name a trace_dir, or a file in one")
    return files


def lines_of(file: Path) -> Iterator[tuple[Place, bytes]]:
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            for number, line in enumerate(stream, start=1):
                yield Place(file, number), line
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None


def decode(document: bytes) -> Line | None:
    try:
        try:
            return _decode(document)
        except msgspec.DecodeError:  # perhaps only half of a surrogate pair, which Python takes
            return msgspec.convert(json.loads(document), Line)  # type: ignore[no-any-return]
    except (ValueError, RecursionError):
        return None


class _Ends(NamedTuple):
    file: Path
    header: Header
    last: str
    seal: Seal | None


@dataclass
class Chains:
    """Read `entries` to the end, and the rest has been filled in."""

    files: list[Path]
    key: str | None
    is_whole_folder: bool
    breaks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsealed: int = 0
    dropped: int = 0
    _writers: dict[str, list[_Ends]] = field(default_factory=lambda: defaultdict(list))

    def entries(self) -> Iterator[tuple[Place, Entry]]:
        for file in self.files:
            yield from self._read(file)
        for ends in self._writers.values():
            self._link(sorted(ends, key=lambda own: own.header.sequence))

    def _read(self, file: Path) -> Iterator[tuple[Place, Entry]]:
        digest, last = chain.hasher(self.key), b""
        header, seal, is_torn = None, None, False
        for place, line in lines_of(file):
            if chain.split(line + b"\n")[1]:  # it is whole but for its newline
                line += b"\n"
            if not line.endswith(b"\n") and b"\r" not in line and not seal:
                is_torn = True
                break
            document, own = chain.split(line)
            said = decode(document)
            if place.line == 1 and not (header := self._header(place, said)):
                return
            if seal:
                self.breaks.append(f"{place}: it comes after the seal")
            elif not hmac.compare_digest(own, digest(last + document)):
                what = "it has been edited, or the line before it is another"
                self.breaks.append(
                    f"{place}: {what if last else 'it is edited, or the key is wrong'}"
                )
                if not last:
                    return
            elif isinstance(said, Entry):
                yield place, said
            elif isinstance(said, Dropped):
                self.dropped += said.decisions
            elif isinstance(said, Seal):
                seal = said
            else:
                self.breaks += [f"{place}: it is not a line of a trace"] * (place.line > 1)
            last = own or last
        if not seal:
            self.unsealed += 1
            torn = ", and its last line is not whole" if is_torn else ""
            self.notes.append(
                f"{file.name} is not sealed{torn}: its writer is running or was killed, "
                "or its end has been cut off"
            )
        if header:
            self._writers[header.writer].append(_Ends(file, header, last.decode("latin-1"), seal))

    def _header(self, place: Place, said: Line | None) -> Header | None:
        if not isinstance(said, Header):
            self.breaks.append(f"{place}: it is not the header of a trace")
        elif said.format != chain.FORMAT:
            raise UsageError(f"{place}: its format is {said.format}; upgrade laya-plugins")
        elif said.keyed and not self.key:
            raise UsageError(f"{place}: it was written with a key; set LAYA_PLUGINS_TRACE_KEY")
        elif self.key and not said.keyed:
            self.breaks.append(f"{place}: a key is set, and this file was written with none")
        else:
            return said
        return None

    def _link(self, files: list[_Ends]) -> None:
        if (first := files[0]).header.sequence and self.is_whole_folder:
            self.notes.append(
                f"the {first.header.sequence} file(s) before {first.file.name} are gone"
            )
        for before, after in zip(files, files[1:], strict=False):  # noqa: RUF007
            if after.header.sequence != before.header.sequence + 1:
                self.breaks.append(f"{after.file.name}: the file before it is missing or repeated")
            elif after.header.previous != before.last:
                self.breaks.append(f"{before.file.name}: it does not end as the next file says")
        if self.is_whole_folder and (seal := files[-1].seal) and seal.continues:
            self.breaks.append(f"{files[-1].file.name}: the file after it is missing")
