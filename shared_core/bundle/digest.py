"""Digests, which say what exactly answered."""

import hashlib

import msgspec


def digest_of(*parts: object) -> str:
    """The SHA-256 of some plain data, whatever the order of its keys."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()
