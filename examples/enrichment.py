"""Derive features from a record's URL. The Ray and BentoML examples call this before deciding."""

import re
from typing import Any
from urllib.parse import urlsplit


def enrich(record: dict[str, Any]) -> dict[str, Any]:
    url = urlsplit(str(record.get("url", "")))
    return record | {
        "https": float(url.scheme == "https"),
        "ip_in_url": bool(re.fullmatch(r"[\d.]+", url.hostname or "")),
    }
