"""What users stored with a release opens in every later one. The samples are never rewritten."""

import json
from pathlib import Path

from laya_plugins import Runtime

SAMPLES = Path(__file__).parents[1] / "samples"


def test_a_bundle_of_format_1():
    records = [{"amount": 150, "country": country} for country in ("DE", "US")]
    records.append({"amount": 1, "country": "DE", "card_id": "c13"})
    decisions = Runtime.load(SAMPLES / "bundle-format-1").decide_many(records)
    assert decisions.actions == ["allow", "block", "block"]
    assert decisions.sources == ["model", "model", "rule"]
    assert json.loads((SAMPLES / "bundle-format-1/stats.json").read_text())["format"] == 1
