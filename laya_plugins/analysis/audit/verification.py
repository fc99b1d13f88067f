"""Deciding a trace's records again, and telling why any comes out otherwise."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from laya_plugins.analysis.audit.bundles import Bundles
from laya_plugins.analysis.audit.chains import Chains, Place
from shared_core.api.decision import Decision
from shared_core.toolkit.batches import Batch, KnownScores
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.traces import Entry

CHUNK_LINES = 2048
MOST_LISTED = 1000
TOLERANCE = 1e-4
KINDS = ("same", "similar", "fallback", "redacted", "invalid", "no_bundle", "mismatch")


def verify(chains: Chains, bundles: Bundles) -> dict[str, Any]:
    counts: Counter[str] = Counter(dict.fromkeys(KINDS, 0))
    listed: dict[str, list[dict[str, str]]] = defaultdict(list)
    entries = chains.entries()
    while chunk := list(itertools.islice(entries, CHUNK_LINES)):
        groups: dict[str, list[tuple[Place, Entry]]] = defaultdict(list)
        for place, entry in chunk:
            groups[entry.digest].append((place, entry))
        for digest, group in groups.items():
            judged = _judge(bundles.get(digest), [entry for _, entry in group])
            for (place, entry), (kind, difference) in zip(group, judged, strict=True):
                counts[kind] += 1
                if difference and len(listed[kind]) < MOST_LISTED:
                    row = {"place": str(place), "id": entry.id, "kind": kind, "what": difference}
                    listed[kind].append(row)
    unused = [f"{path} decided nothing in this trace" for path in bundles.unused.values()]
    return {
        "passed": not (chains.breaks or counts["mismatch"] or counts["no_bundle"]),
        "files": len(chains.files),
        "unsealed": chains.unsealed,
        "decisions": counts.total(),
        "dropped": chains.dropped,
        "decided_again": dict(counts),
        "breaks": [{"what": text} for text in chains.breaks[:MOST_LISTED]],
        "differences": [row for kind in reversed(KINDS) for row in listed[kind]],
        "notes": [{"what": text} for text in [*bundles.problems.values(), *chains.notes, *unused]],
    }


def record_of(pipeline: Pipeline, entry: Entry) -> dict[str, Any] | None:
    """`None` if a value that could bear on its decision has been redacted."""
    policy = pipeline.policy
    record = entry.inputs | entry.ids
    if any(span.name not in (entry.counts or {}) for span in policy.spans):
        return None
    for field in (field for field in pipeline.fields if field.feature.sensitive):
        if field.in_model or field.name in policy.names:
            return None
        record[field.name] = field.example(np.random.default_rng(0))
    return record


def with_counts(pipeline: Pipeline, entries: Sequence[Entry]) -> Pipeline:
    spans = pipeline.policy.spans
    counts = [[(entry.counts or {}).get(span.name) for span in spans] for entry in entries]
    return pipeline.with_counts(np.array(counts, np.float64))


def _judge(pipeline: Pipeline | None, entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    """For each entry: its kind, and what differs."""
    if pipeline is None:
        yield from [("no_bundle", "")] * len(entries)
        return
    records = [record_of(pipeline, entry) for entry in entries]
    pipeline, fresh = with_counts(pipeline, entries), pipeline.parser.records(records)
    as_recorded = _with_recorded_scores(pipeline, pipeline.parser.records(records), entries)
    run_stages(pipeline, fresh)
    for row, (entry, record) in enumerate(zip(entries, records, strict=True)):
        if entry.error and entry.action:
            yield "mismatch", "it has both an action and an error"
        elif (entry.version, entry.model_digest) != (
            pipeline.manifest.version,
            pipeline.bundle.model_digest,
        ):
            yield "mismatch", "its version or its model is not that bundle's"
        elif (entry.error or "").startswith("[InvalidInput]"):
            yield "invalid", ""
        elif record is None:
            yield "redacted", ""
        else:
            decisions = (pipeline.reporter.decision(b, row, "", 0) for b in (as_recorded, fresh))
            yield _compare(entry, *decisions)


def _with_recorded_scores(pipeline: Pipeline, batch: Batch, entries: Sequence[Entry]) -> Batch:
    """Whatever gave the scores, or failed to, the rules and gates must have held."""
    scores, is_scored = np.zeros_like(batch.scores), np.zeros(len(batch), np.bool_)
    for row, entry in enumerate(entries):
        if len(recorded := _scores(entry)) == pipeline.width:
            scores[row], is_scored[row] = list(recorded.values()), True
    run_stages(pipeline.replace(cache=KnownScores(scores, is_scored)), batch)
    return batch


def _compare(entry: Entry, ruled: Decision, fresh: Decision) -> tuple[str, str]:
    was = _answer(entry)
    if entry.rules != ruled.rules:
        return "mismatch", f"the rules were {list(entry.rules)}, and are {list(ruled.rules)}"
    had_no_rung = (entry.error or "").startswith("[Unavailable]")
    if was != _answer(ruled) and not had_no_rung:
        return "mismatch", f"it was {was}, and its own scores lead to {_answer(ruled)}"
    if _marks(entry) != _marks(ruled) and not had_no_rung:
        return (
            "mismatch",
            f"its gating, flags or confidence were {_marks(entry)}, not {_marks(ruled)}",
        )
    change = f"it was {was}, and is {_answer(fresh)}" if was != _answer(fresh) else ""
    if entry.source == "similar":
        return "similar", change
    if had_no_rung or (entry.source == "fallback" and not _scores(entry)):
        return "fallback", change
    old, new = _scores(entry), _scores(fresh)
    pairs = zip(old.values(), new.values(), strict=True)
    if old.keys() == new.keys() and all(abs(a - b) <= TOLERANCE * max(abs(a), 1) for a, b in pairs):
        return "same", change and f"{change}: rounding, on a threshold"
    return "mismatch", change or f"its scores were {old}, and are {new}"


def _marks(decision: Decision) -> tuple[Any, ...]:
    """Less the flags that come of the model's input, or of a value that may be redacted."""
    flags = [own for own in decision.flags if own != "truncated" and "unlisted:" not in own]
    return decision.gated, flags, decision.confidence


def _scores(decision: Decision) -> dict[str, float]:
    return decision.probabilities or decision.scores or {}


def _answer(decision: Decision) -> str:
    if decision.error:
        return decision.error.partition(" ")[0]
    return repr(decision.action) + (f" with {list(decision.labels)}" if decision.labels else "")
