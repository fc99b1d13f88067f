"""Reading a trace's files, and verifying the hash chain that links their lines."""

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
from shared_core.toolkit.traces import Dropped, Entry, Header, ListChange, Seal, chain

Line = Header | Entry | Dropped | ListChange | Seal
_decode = msgspec.json.Decoder(Line).decode


class TraceLocation(NamedTuple):
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line}"


def files_of(trace: Path) -> list[Path]:
    """Return the trace files in a folder, oldest first, or just `trace` if it is a file."""
    files = sorted(trace.glob(chain.PATTERN)) if trace.is_dir() else [trace]
    if not files or not files[0].exists():
        raise UsageError(f"there is no trace at {trace}; name a trace_dir, or a file in one")
    return files


def lines_of(file: Path) -> Iterator[tuple[TraceLocation, bytes]]:
    """Yield each raw line of a trace file, which may be gzipped, with its location."""
    try:
        with file.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            for number, line in enumerate(stream, start=1):
                yield TraceLocation(file, number), line
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None


def decode(document: bytes) -> Line | None:
    """Parse one line's JSON. Returns `None` if it is not a valid trace line."""
    try:
        try:
            return _decode(document)
        except msgspec.DecodeError:  # may be a lone surrogate, which the json module accepts
            return msgspec.convert(json.loads(document), Line)  # type: ignore[no-any-return]
    except (ValueError, RecursionError):
        return None


class _FileBoundary(NamedTuple):
    """The header and the end of one trace file, which link it to the files before and after it."""

    file: Path
    header: Header
    last_hash: str
    seal: Seal | None


@dataclass
class ChainVerifier:
    """Reads trace files and verifies their hash chains, of which there is one for each writer.

    `breaks`, `notes` and the counts are complete only once `entries()` is exhausted.
    """

    files: list[Path]
    key: str | None
    is_whole_folder: bool
    breaks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unsealed: int = 0
    dropped: int = 0
    list_changes: int = 0
    _writers: dict[str, list[_FileBoundary]] = field(default_factory=lambda: defaultdict(list))

    def entries(self) -> Iterator[tuple[TraceLocation, Entry]]:
        """Yield each decision whose hash is valid, with its location."""
        for file in self.files:
            yield from self._read(file)
        for boundaries in self._writers.values():
            self._check_file_sequence(
                sorted(boundaries, key=lambda boundary: boundary.header.sequence)
            )

    def _read(self, file: Path) -> Iterator[tuple[TraceLocation, Entry]]:
        hasher, last_hash = chain.hasher(self.key), b""
        header, seal, is_torn = None, None, False
        for place, line in lines_of(file):
            if chain.split(line + b"\n")[1]:  # the line is complete except for its newline
                line += b"\n"
            if not line.endswith(b"\n") and b"\r" not in line and not seal:
                is_torn = True
                break
            document, line_hash = chain.split(line)
            decoded = decode(document)
            if place.line == 1 and not (header := self._check_header(place, decoded)):
                return
            if seal:
                self.breaks.append(f"{place}: this line comes after the file's seal")
            elif not hmac.compare_digest(line_hash, hasher(last_hash + document)):
                reason = "this line was edited, or the line before it is not the original one"
                self.breaks.append(
                    f"{place}: "
                    f"{reason if last_hash else 'this line was edited, or the key is wrong'}"
                )
                if not last_hash:
                    return
            elif isinstance(decoded, Entry):
                yield place, decoded
            elif isinstance(decoded, Dropped):
                self.dropped += decoded.decisions
            elif isinstance(decoded, ListChange):
                self.list_changes += 1
            elif isinstance(decoded, Seal):
                seal = decoded
            else:
                self.breaks += [f"{place}: this is not a valid trace line"] * (place.line > 1)
            last_hash = line_hash or last_hash
        if not seal:
            self.unsealed += 1
            torn = ", and its last line is incomplete" if is_torn else ""
            self.notes.append(
                f"{file.name} is not sealed{torn}: its writer is running or was killed, "
                "or its end has been cut off"
            )
        if header:
            self._writers[header.writer].append(
                _FileBoundary(file, header, last_hash.decode("latin-1"), seal)
            )

    def _check_header(self, place: TraceLocation, decoded: Line | None) -> Header | None:
        if not isinstance(decoded, Header):
            self.breaks.append(f"{place}: the first line is not a trace header")
        elif decoded.format != chain.FORMAT:
            raise UsageError(
                f"{place}: the trace has the unknown format {decoded.format}; upgrade laya-plugins"
            )
        elif decoded.keyed and not self.key:
            raise UsageError(
                f"{place}: the trace was written with a key; set LAYA_PLUGINS_TRACE_KEY"
            )
        elif self.key and not decoded.keyed:
            self.breaks.append(f"{place}: a key is set, but this file was written without one")
        else:
            return decoded
        return None

    def _check_file_sequence(self, files: list[_FileBoundary]) -> None:
        """Check that one writer's files follow each other, with none missing or altered."""
        if (first := files[0]).header.sequence and self.is_whole_folder:
            self.notes.append(
                f"the {first.header.sequence} file(s) before {first.file.name} are gone"
            )
        for before, after in zip(files, files[1:], strict=False):  # noqa: RUF007
            if after.header.sequence != before.header.sequence + 1:
                self.breaks.append(f"{after.file.name}: the file before it is missing or repeated")
            elif after.header.previous != before.last_hash:
                self.breaks.append(
                    f"{before.file.name}: its last hash differs from the one in the next file's "
                    "header"
                )
        if self.is_whole_folder and (seal := files[-1].seal) and seal.continues:
            self.breaks.append(f"{files[-1].file.name}: the file after it is missing")
