"""A bundle's digest: the root of a Merkle tree whose leaves are the parts of the bundle.

Traces refer to bundles by this digest, so the way that a leaf is encoded must never change.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import Manifest

Leaves = dict[str, str]
"""Maps the name of each part, in order, to its text or, for a file, to its digest."""


def of_manifest(manifest: Manifest) -> Leaves:
    """Return the leaves for the manifest's keys and features.

    Keys that have their default value are left out, so that adding a key to the format does not
    change any existing digest.
    """
    parts: dict[str, Any] = msgspec.to_builtins(manifest)
    parts |= {f"feature {table.pop('name')}": table for table in parts.pop("features")}
    parts = {key: value for key, value in parts.items() if value and key not in ("rules", "gate")}
    return {
        key: msgspec.json.encode(value, order="sorted").decode() for key, value in parts.items()
    }


def of_files(manifest: Manifest, folder: Folder) -> Leaves:
    """Return the leaves for the files that no stage's digest covers.

    For a Python model these include every unused file, because the model may have read any of them.
    """
    cache = manifest.cache
    names = [cache.encoder, cache.tokenizer] if cache.mode == "similar" else []
    names += [cache.student] if cache.mode == "learned" else []
    names += [] if manifest.model.path else folder.unused_files()
    return {f"file {name}": folder.digest(name) for name in names if name}


def root(leaves: Leaves) -> str:
    """Return the Merkle root in hex. As in RFC 6962, leaves and pairs get different prefixes."""
    texts = (f"{len(name)}:{name}{text}" for name, text in leaves.items())
    level = [_hash(b"\0" + text.encode(errors="surrogatepass")) for text in texts]
    while len(level) > 1:
        pairs = (level[start : start + 2] for start in range(0, len(level), 2))
        level = [_hash(b"\1" + b"".join(pair)) if len(pair) == 2 else pair[0] for pair in pairs]
    return level[0].hex()


def changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[dict[str, str | None]]:
    """List the parts that were added, removed or changed between two bundles' leaves.

    The order of rules, gates and features matters, so a change of order is listed too.
    """
    differences: list[dict[str, str | None]] = []
    for part in dict.fromkeys([*new, *old]):
        before, after = old.get(part), new.get(part)
        if before != after:
            change = "added" if before is None else "removed" if after is None else "changed"
            differences.append({"part": part, "change": change, "old": before, "new": after})
    for kind in ("feature ", "rule ", "gate "):
        old_order, new_order = (
            [
                part.removeprefix(kind)
                for part in leaves
                if part.startswith(kind) and part in opposite_leaves
            ]
            for leaves, opposite_leaves in ((old, new), (new, old))
        )
        if moved := [pair for pair in zip(old_order, new_order, strict=True) if pair[0] != pair[1]]:
            before, after = (", ".join(names) for names in zip(*moved, strict=True))
            differences.append(
                {"part": f"{kind}order", "change": "changed", "old": before, "new": after}
            )
    return differences


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
