"""The public `backfill` function, and the same for files."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from laya_plugins.build.windows.definitions import Definitions
from laya_plugins.errors import UsageError
from laya_plugins.io.options import ReadOptions
from shared_core.api.extras import require


def backfill(history: Any, windows: str | os.PathLike[str]) -> Any:
    """Give each past record the windows that serving would have given it.

    Records count in order of time, and those with the same time in the order of their rows.

    Args:
        history: A pandas, Polars or Arrow table of past records, in any order.
        windows: A TOML file of windowed `[[features]]`, or a bundle that has some.

    Returns:
        A table of the same kind and order, with one more column for each window. A missing value
        is NaN in pandas, and null otherwise.

    Raises:
        LayaError: If a window or a record is invalid.
        ImportError: If the `backfill` extra is not installed.
    """
    require("backfill", "duckdb", "pyarrow", "pandas")
    from laya_plugins.build.backfill import engine, outputs, sources

    if isinstance(history, str | os.PathLike):
        raise UsageError("give the history as a table; for a file, run `laya-plugins backfill`")
    definitions = Definitions(windows)
    source = sources.TableSource(history, dict.fromkeys(definitions.columns))
    with tempfile.TemporaryDirectory(prefix="laya-") as scratch:
        computed = engine.Engine(definitions, source, Path(scratch))
        parts = [values for _, values in computed.chunks()]
    values = np.vstack(parts or [np.empty((0, len(computed.names)))])
    return outputs.with_columns(history, computed.names, values)


def backfill_file(file: Path, windows: Path, out: Path, options: ReadOptions) -> int:
    """Write `file`'s records with their windows to `out`, and return how many there are."""
    require("backfill", "duckdb", "pyarrow", "pandas")
    from laya_plugins.build.backfill import engine, outputs, sources

    if out.exists() or not out.parent.is_dir():
        raise UsageError(f"cannot write {out}; name a new file in a folder that exists")
    definitions = Definitions(windows)
    with tempfile.TemporaryDirectory(prefix=".laya-", dir=out.parent) as folder:
        scratch = Path(folder)
        expected = dict.fromkeys([*definitions.declared, *definitions.columns])
        source = sources.open_source(file, expected, options, scratch)
        write = outputs.writer_for(out, source)
        computed = engine.Engine(definitions, source, scratch)
        count = write(scratch / "draft", computed.names, computed.chunks())
        (scratch / "draft").rename(out)
    return count
