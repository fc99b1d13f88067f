"""The arguments of `pack` that describe the model, its data and the output folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from laya_plugins.io.options import ReadOptions
from shared_core.toolkit.bundles import Kind

FilePath = str | os.PathLike[str]


class PackOptions(NamedTuple):
    """The fields are documented as the arguments of `laya_plugins.pack`."""

    model: Any
    data: Any
    out: Path
    label: str | None
    classes: Sequence[str] | None
    kind: Kind | None
    encoder: Any
    question: Any
    files: FilePath | None
    reading: ReadOptions = ReadOptions()
    """How to read `data`, if it is a file."""
    windows: FilePath | None = None
    teach: Any = None
    text: str | Sequence[str] | None = None
    prefix: str | None = None
    gate: Mapping[str, str] | None = None
    """For `train`: a gate to write into a new manifest."""
