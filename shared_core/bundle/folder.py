"""Reading a bundle's files, none of which may lie outside its folder."""

import codecs
import hashlib
import os
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec

from shared_core.api.errors import BundleError

MANIFEST = "laya.toml"
NOT_COPIED = shutil.ignore_patterns(".git", "..*")
"""The second is where Kubernetes keeps what a volume's files are links to."""

BundlePath = str | os.PathLike[str]
Stored = TypeVar("Stored", bound=msgspec.Struct)


class Folder:
    """The folder of a bundle."""

    def __init__(self, path: BundlePath) -> None:
        given = Path(path).expanduser()
        self.root = (given.parent if given.name == MANIFEST else given).resolve()
        if not (self.root / MANIFEST).is_file():
            raise BundleError(f"{given} is not a bundle: give a folder that holds {MANIFEST}")
        self.used: set[str] = set()
        """The names of the files that have been asked for."""

    def has(self, name: str) -> bool:
        return os.path.isfile(self.root / name)  # noqa: PTH113 (is_file raises on a long name)

    def path(self, name: str, named_by: str = MANIFEST) -> Path:
        """A file of the bundle. `named_by` is the place that refers to it, for messages."""
        if "\0" in name or not (path := (self.root / name).resolve()).is_relative_to(self.root):
            raise BundleError(f"{named_by}: {name!r} is outside the bundle; copy the file into it")
        if not self.has(name):
            raise BundleError(
                f"{named_by}: the bundle has no file {name!r}; add it or fix the path"
            )
        self.used.add(os.path.relpath(self.root / name, self.root))
        return path

    def others(self) -> list[str]:
        """The files that have not been asked for, less the hidden and those that lie outside."""
        names = (path.relative_to(self.root) for path in sorted(self.root.rglob("*")))
        return [
            str(name)
            for name in names
            if not any(part.startswith((".", "__pycache__")) for part in name.parts)
            and name.parts[0] != "profiles"
            and str(name) not in self.used
            and self.has(str(name))
            and (self.root / name).resolve().is_relative_to(self.root)
        ]

    def digest(self, name: str) -> str:
        with self.path(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def versioned(self, name: str, shape: type[Stored], version: int) -> Stored | None:
        """A JSON file that `pack` writes, with a `format`, and that a bundle can do without."""
        if not self.has(name):
            return None
        try:
            stored = msgspec.json.decode(self.text(name), type=shape)
        except msgspec.DecodeError as error:
            raise BundleError(
                f"{name}: {error}; pack the model again, or delete the file"
            ) from None
        if (found := stored.format) != version:  # type: ignore[attr-defined]
            raise BundleError(
                f"{name}: format is {found}, and this release reads {version}; "
                "upgrade laya-plugins, or delete the file"
            )
        return stored

    def text(self, name: str, named_by: str = MANIFEST) -> str:
        """A text file, however an editor saved it: with or without a BOM, any line ending."""
        try:
            raw = self.path(name, named_by).read_bytes()
            wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = raw.decode("utf-16" if wide else "utf-8-sig")
        except OSError as error:
            raise BundleError(f"{name} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise BundleError(f"{name}:{line}: not UTF-8; save the file as UTF-8") from None
        return text.replace("\r\n", "\n").replace("\r", "\n")
