"""Encodes a decided batch as JSON, without building a `Decision` for each row.

Rows with the same action, rules and flags differ only in their id and scores. So one of them is
encoded with placeholders, and the others fill those in. A test compares this with plain encoding.
"""

from collections.abc import Iterator

import msgspec

from shared_core.stages.arbiter.report import Reporter, codes_of
from shared_core.stages.batch import Batch

MAX_TEMPLATES = 4096
_PLACEHOLDER = msgspec.Raw(b"\0")  # JSON never holds this byte


def json_members(reporter: Reporter, batch: Batch, rows: slice, batch_id: str) -> Iterator[bytes]:
    """Yield each row's JSON after its opening brace. No row may have an error or labels."""
    templates, codes = reporter.json_templates, codes_of(batch, rows)
    if len(templates) > MAX_TEMPLATES:
        templates = reporter.json_templates = {}
    for code in set(codes).difference(templates):
        templates[code] = _template(reporter, batch, rows.start + codes.index(code))
    numbers = [batch.outcome["confidence"][rows], *batch.scores[rows].T]
    texts = [msgspec.json.encode(column.tolist())[1:-1].split(b",") for column in numbers]
    ids = [batch_id.encode()] * len(codes), range(rows.start, rows.stop)
    return map(bytes.__mod__, map(templates.__getitem__, codes), zip(*ids, *texts, strict=True))


def _template(reporter: Reporter, batch: Batch, row: int) -> bytes:
    """Return a format that takes a batch id, a row, a confidence and the scores."""
    decision = reporter.decision(batch, row, "", 0)
    changes: dict[str, object] = {"id": _PLACEHOLDER}
    id_format, skipped = b'"%b-%d"', b"%.0b"
    if decision.probabilities:
        changes["confidence"] = _PLACEHOLDER
        changes["probabilities"] = dict.fromkeys(decision.probabilities, _PLACEHOLDER)
    else:
        id_format += skipped * (1 if decision.scores else 1 + batch.scores.shape[1])
        changes["scores"] = decision.scores and dict.fromkeys(decision.scores, _PLACEHOLDER)
    text = msgspec.json.encode(msgspec.structs.replace(decision, **changes))[1:]
    return text.replace(b"%", b"%%").replace(b"\0", id_format, 1).replace(b"\0", b"%b")
