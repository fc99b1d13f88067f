"""What BentoML may call a bundle."""

import re
import zlib


def service_name(bundle_name: str) -> str:
    """The name as it is, if it makes a Bento's tag; otherwise what is left of it, and a hash."""
    plain = re.sub(r"[^a-z0-9_-]", "", bundle_name.lower())[:40].strip("_-")
    return (
        plain if plain == bundle_name else f"{plain or 'laya'}-{zlib.crc32(bundle_name.encode()):x}"
    )
