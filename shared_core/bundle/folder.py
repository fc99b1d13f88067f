"""Reads a bundle's files, and refuses any path that leads outside the bundle's folder."""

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
"""What a copy of a bundle leaves out.

A Kubernetes volume's files are links into folders named `..*`, which would be copied twice.
"""

BundlePath = str | os.PathLike[str]
Stored = TypeVar("Stored", bound=msgspec.Struct)


class Folder:
    """The folder of a bundle. It records which of its files are used.

    Args:
        path: The folder, or the manifest in it.

    Raises:
        BundleError: The folder has no manifest.
    """

    def __init__(self, path: BundlePath) -> None:
        location = Path(path).expanduser()
        self.root = (location.parent if location.name == MANIFEST else location).resolve()
        if not (self.root / MANIFEST).is_file():
            raise BundleError(f"{location} is not a bundle: give a folder that holds {MANIFEST}")
        self.used: set[str] = set()
        """The files that have been requested through `path`, relative to `root`."""

    def has(self, name: str) -> bool:
        """Return whether the bundle has a file of this name."""
        return os.path.isfile(self.root / name)  # noqa: PTH113 (is_file raises on a long name)

    def path(self, name: str, named_by: str = MANIFEST) -> Path:
        """Return the absolute path of a bundle's file, and mark the file as used.

        Args:
            name: The file's path within the bundle.
            named_by: The place that refers to the file, for error messages.

        Raises:
            BundleError: The file does not exist, or is outside the bundle.
        """
        if "\0" in name or not (path := (self.root / name).resolve()).is_relative_to(self.root):
            raise BundleError(f"{named_by}: {name!r} is outside the bundle; copy the file into it")
        if not self.has(name):
            raise BundleError(
                f"{named_by}: the bundle has no file {name!r}; add it or fix the path"
            )
        self.used.add(os.path.relpath(self.root / name, self.root))
        return path

    def unused_files(self) -> list[str]:
        """List the files not used so far, except hidden files, profiles and links to outside."""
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
        """Return the SHA-256 of a file, in hex."""
        with self.path(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def read_optional_json(
        self, name: str, struct_type: type[Stored], version: int
    ) -> Stored | None:
        """Read an optional JSON file that `pack` writes, or return None if it is absent.

        Raises:
            BundleError: The file does not fit `struct_type`, or its `format` is not `version`.
        """
        if not self.has(name):
            return None
        try:
            stored = msgspec.json.decode(self.text(name), type=struct_type)
        except msgspec.DecodeError as error:
            raise BundleError(
                f"{name}: {error}; pack the model again, or delete the file"
            ) from None
        if (file_format := stored.format) != version:  # type: ignore[attr-defined]
            raise BundleError(
                f"{name}: format is {file_format}, and this release reads {version}; "
                "upgrade laya-plugins, or delete the file"
            )
        return stored

    def text(self, name: str, named_by: str = MANIFEST) -> str:
        """Read a UTF-8 or UTF-16 text file. Any BOM is dropped, and line endings are normalised.

        Raises:
            BundleError: The file is absent, is outside the bundle, or cannot be read or decoded.
        """
        try:
            raw = self.path(name, named_by).read_bytes()
            is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
        except OSError as error:
            raise BundleError(f"{name} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise BundleError(f"{name}:{line}: not UTF-8; save the file as UTF-8") from None
        return text.replace("\r\n", "\n").replace("\r", "\n")
