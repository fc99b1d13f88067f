"""Opening a file of records, and detecting its format from its content."""

import contextlib
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.progress import wrap_file

from laya_plugins.errors import UsageError
from laya_plugins.io import delimited, documents, encodings
from laya_plugins.io.options import ReadOptions, Row, column_renamer
from laya_plugins.io.pipes import OpenPipe
from shared_core.api.extras import require

HEAD_BYTES = 1 << 18
PROGRESS_FROM_BYTES = 1 << 20


def read_rows(path: Path, options: ReadOptions) -> Iterator[Row]:
    """Yield the rows of a CSV, TSV, JSON, JSON Lines or Parquet file, which may be gzipped.

    The path `-` means standard input. Raises `UsageError` if the file cannot be read.
    """
    name = "stdin" if str(path) == "-" else path
    try:
        with contextlib.ExitStack() as stack:
            head, stream = _peek(source := stack.enter_context(_open(path, options)), options)
            is_paused = isinstance(source, OpenPipe) and source.has_paused
            if head.startswith(b"\x1f\x8b"):
                (head, stream), is_paused = _peek(gzip.GzipFile(fileobj=stream), options), False
            yield from (
                _read_parquet(stream, options)
                if head[:4] == b"PAR1"
                else _read_text(head, stream, options, is_paused)
            )
    except BrokenPipeError:  # from `before_waiting`
        raise
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(
            f"{name} cannot be read: {getattr(error, 'strerror', None) or error}"
        ) from None


def _read_text(
    head: bytes, stream: IO[bytes], options: ReadOptions, is_paused: bool
) -> Iterator[Row]:
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError("this is a workbook or an archive; save the sheet as CSV")
    encoding = encodings.detect(head, options.encoding)
    text = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="")
    start = head.decode(encoding, "ignore")
    if documents.is_json(start):
        return documents.read(text, start, options)
    # The head of a pipe that has paused is all that there is, so the sample must end with it.
    return delimited.read(text, options, start.count("\n") if is_paused else None)


def _read_parquet(stream: IO[bytes], options: ReadOptions) -> Iterator[Row]:
    require("parquet", "pyarrow")
    import pyarrow.parquet

    with tempfile.TemporaryFile() as spool:  # Parquet needs to seek, and a pipe cannot
        shutil.copyfileobj(stream, spool)
        try:
            file = pyarrow.parquet.ParquetFile(spool)
            names = list(map(column_renamer(options.types), file.schema_arrow.names))
            delimited.check_columns(names, options)
            batches = (batch.rename_columns(names).to_pylist() for batch in file.iter_batches(4096))
            records = (record for batch in batches for record in batch)
            yield from (Row(number, record) for number, record in enumerate(records, start=1))
        except pyarrow.ArrowException as error:
            raise UsageError(f"not a readable Parquet file: {error}") from None


def parquet_types(path: Path, names: Sequence[str]) -> dict[str, Any]:
    """Return the Arrow type of each column, or None unless it is in a Parquet file at `path`."""
    require("parquet", "pyarrow")
    import pyarrow.parquet

    types: dict[str, Any] = dict.fromkeys(names)
    with contextlib.suppress(pyarrow.ArrowException, OSError):  # reading its rows reports these
        rename, schema = (
            column_renamer(types),
            pyarrow.parquet.read_schema(path) if path.is_file() else (),
        )
        types |= {rename(column.name): column.type for column in schema}
    return {name: types[name] for name in names}


@contextlib.contextmanager
def _open(path: Path, options: ReadOptions) -> Iterator[Any]:
    if str(path) == "-":
        pipe = options.before_waiting and OpenPipe.of(sys.stdin.buffer, options.before_waiting)
        yield pipe or sys.stdin.buffer
        return
    size = path.stat().st_size
    quiet = size < PROGRESS_FROM_BYTES or not sys.stderr.isatty()
    with path.open("rb") as file:
        if quiet:
            yield file
        else:
            with wrap_file(
                file, size, console=Console(stderr=True), transient=True
            ) as file_with_progress:
                yield file_with_progress


class _PrefixedStream(io.RawIOBase):
    """A stream that returns the bytes already read from another stream, and then the rest of it."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)


def _peek(stream: Any, options: ReadOptions) -> tuple[bytes, IO[bytes]]:
    head = (
        stream.read_head(HEAD_BYTES, options.types)
        if isinstance(stream, OpenPipe)
        else stream.read(HEAD_BYTES)
    )
    return head, io.BufferedReader(_PrefixedStream(head, stream), 1 << 16)
