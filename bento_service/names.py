"""Turns a bundle's name into a valid BentoML service name."""

import re
import zlib


def service_name(bundle_name: str) -> str:
    """Return the name if it is a valid Bento tag, or else its valid characters and a hash."""
    sanitized = re.sub(r"[^a-z0-9_-]", "", bundle_name.lower())[:40].strip("_-")
    return (
        sanitized
        if sanitized == bundle_name
        else f"{sanitized or 'laya'}-{zlib.crc32(bundle_name.encode()):x}"
    )
