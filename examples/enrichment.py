"""What the examples add to a record before it is decided: the features that its URL gives away."""

import re
from typing import Any
from urllib.parse import urlsplit


def enrich(record: dict[str, Any]) -> dict[str, Any]:
    url = urlsplit(str(record.get("url", "")))
    return record | {
        "https": float(url.scheme == "https"),
        "ip_in_url": bool(re.fullmatch(r"[\d.]+", url.hostname or "")),
    }
