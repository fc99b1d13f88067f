"""Content hashes, which identify the exact bundle or model that gave an answer."""

import hashlib

import msgspec


def digest_of(*parts: object) -> str:
    """Return the SHA-256 of plain data, in hex. The order of dict keys does not affect it."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()
