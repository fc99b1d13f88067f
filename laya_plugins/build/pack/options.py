"""What `pack` has been asked to pack."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from laya_plugins.io.options import Options
from shared_core.toolkit.bundles import Kind

Place = str | os.PathLike[str]


class PackOptions(NamedTuple):
    """`pack` describes each."""

    model: Any
    data: Any
    out: Path
    label: str | None
    classes: Sequence[str] | None
    kind: Kind | None
    encoder: Place | None
    question: Any
    files: Place | None
    reading: Options = Options()
    """How to read `data`, if it is a file."""
