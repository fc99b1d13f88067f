"""Re-deciding a trace's records, and classifying each result that differs from the trace."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from laya_plugins.analysis.audit.bundles import TraceBundles
from laya_plugins.analysis.audit.chains import ChainVerifier, TraceLocation
from laya_plugins.analysis.audit.records import ERASED, TraceReader, as_recorded, record_of
from shared_core.api.decision import ESTIMATED_REASONS, Decision
from shared_core.toolkit.batches import Batch, KnownScores
from shared_core.toolkit.pipelines import Pipeline, run_stages
from shared_core.toolkit.traces import Entry

CHUNK_LINES = 2048
MAX_LISTED = 1000
TOLERANCE = 1e-4
DECIDED_AGAIN = ("same", "similar", "learned", "fallback")
KINDS = (*DECIDED_AGAIN, "redacted", "erased", "invalid", "no_bundle", "mismatch")


def verify(chains: ChainVerifier, bundles: TraceBundles, reader: TraceReader) -> dict[str, Any]:
    """Verify the hash chains, re-decide every record, and return the report of `audit verify`."""
    counts: Counter[str] = Counter(dict.fromkeys(KINDS, 0))
    listed: dict[str, list[dict[str, str]]] = defaultdict(list)
    entries, erased = chains.entries(), 0
    while chunk := list(itertools.islice(entries, CHUNK_LINES)):
        groups: dict[str, list[tuple[TraceLocation, Entry]]] = defaultdict(list)
        for place, entry in chunk:
            groups[entry.digest].append((place, opened := reader.decrypted(entry)))
            erased += opened.encrypted == ERASED
        for digest, group in groups.items():
            outcomes = _classify(bundles.get(digest), [entry for _, entry in group])
            for (place, entry), (kind, difference) in zip(group, outcomes, strict=True):
                counts[kind] += 1
                if difference and len(listed[kind]) < MAX_LISTED:
                    row = {"place": str(place), "id": entry.id, "kind": kind, "what": difference}
                    listed[kind].append(row)
    unused = [
        f"{path} made none of the decisions in this trace" for path in bundles.unused.values()
    ]
    return {
        "passed": not (chains.breaks or counts["mismatch"] or counts["no_bundle"]),
        "warning": _warning(counts),
        "files": len(chains.files),
        "unsealed": chains.unsealed,
        "decisions": counts.total(),
        "dropped": chains.dropped,
        "erased": erased,
        "list_changes": chains.list_changes,
        "decided_again": dict(counts),
        "breaks": [{"what": text} for text in chains.breaks[:MAX_LISTED]],
        "differences": [row for kind in reversed(KINDS) for row in listed[kind]],
        "notes": [
            {"what": text}
            for text in [*bundles.problems.values(), *chains.notes, *reader.problems, *unused]
        ],
    }


def _warning(counts: Counter[str]) -> str | None:
    """Say so if the report's "passed" would mean only that the hash chains are intact."""
    if any(counts[kind] for kind in (*DECIDED_AGAIN, "mismatch")):
        return None
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    reason = kinds or "the trace has none"
    return f"no record could be decided again ({reason}), so only the hash chains were checked"


def _classify(pipeline: Pipeline | None, entries: Sequence[Entry]) -> Iterator[tuple[str, str]]:
    """For each entry, yield one of `KINDS` and a description of any difference."""
    if pipeline is None:
        yield from [("no_bundle", "")] * len(entries)
        return
    records = [record_of(pipeline, entry) for entry in entries]
    pipeline, fresh = as_recorded(pipeline, entries), pipeline.parser.records(records)
    from_scores = _with_recorded_scores(pipeline, pipeline.parser.records(records), entries)
    run_stages(pipeline, fresh)
    sensitive = {field.name for field in pipeline.fields if field.feature.sensitive}
    for row, (entry, record) in enumerate(zip(entries, records, strict=True)):
        if entry.error and entry.action:
            yield "mismatch", "it has both an action and an error"
        elif (entry.version, entry.model_digest) != (
            pipeline.manifest.version,
            pipeline.bundle.model_digest,
        ):
            yield "mismatch", "its version or model digest does not match the bundle"
        elif not sensitive.issuperset(entry.redacted):
            yield "mismatch", "it hides a feature that is not sensitive"
        elif (entry.error or "").startswith("[InvalidInput]"):
            yield "invalid", ""
        elif record is None:
            yield "erased" if entry.encrypted == ERASED else "redacted", ""
        else:
            decisions = (pipeline.reporter.decision(b, row, "", 0) for b in (from_scores, fresh))
            yield _compare(entry, *decisions)


def _with_recorded_scores(pipeline: Pipeline, batch: Batch, entries: Sequence[Entry]) -> Batch:
    """Apply the rules and gates to the recorded scores. They must hold whatever the source was."""
    scores, is_scored = np.zeros_like(batch.scores), np.zeros(len(batch), np.bool_)
    for row, entry in enumerate(entries):
        if len(recorded := _scores(entry)) == pipeline.width:
            scores[row], is_scored[row] = list(recorded.values()), True
    is_truncated = np.array(["truncated" in entry.flags for entry in entries], np.bool_)
    run_stages(pipeline.replace(cache=KnownScores(scores, is_scored, is_truncated)), batch)
    return batch


def _compare(entry: Entry, from_recorded: Decision, fresh: Decision) -> tuple[str, str]:
    """Compare an entry with two new decisions, made from its recorded and from fresh scores."""
    recorded_answer = _answer(entry)
    if entry.rules != from_recorded.rules:
        return (
            "mismatch",
            f"the matched rules were {list(entry.rules)}, and are now {list(from_recorded.rules)}",
        )
    was_unavailable = (entry.error or "").startswith("[Unavailable]")
    if recorded_answer != _answer(from_recorded) and not was_unavailable:
        return (
            "mismatch",
            f"it was {recorded_answer}, but its recorded scores lead to {_answer(from_recorded)}",
        )
    if _annotations(entry) != _annotations(from_recorded) and not was_unavailable:
        return (
            "mismatch",
            f"its gating, flags or confidence were {_annotations(entry)}, not "
            f"{_annotations(from_recorded)}",
        )
    change = (
        f"it was {recorded_answer}, and is {_answer(fresh)}"
        if recorded_answer != _answer(fresh)
        else ""
    )
    if entry.source in ("similar", "learned"):
        return entry.source, change
    if was_unavailable or (entry.source == "fallback" and not _scores(entry)):
        return "fallback", change
    old, new = _scores(entry), _scores(fresh)
    pairs = zip(old.values(), new.values(), strict=True)
    if old.keys() == new.keys() and all(abs(a - b) <= TOLERANCE * max(abs(a), 1) for a, b in pairs):
        return "same", change and f"{change}: a rounding difference crossed a threshold"
    return "mismatch", change or f"its scores were {old}, and are now {new}"


def _annotations(decision: Decision) -> tuple[Any, ...]:
    """Return the gating, flags and confidence to compare.

    Flags that depend on the model's input, on a value that may be redacted, or on the state of
    the window store, are left out.
    """
    flags = [
        flag
        for flag in decision.flags
        if flag not in ("truncated", "reused_id", ESTIMATED_REASONS)
        and "unlisted:" not in flag
        and not flag.startswith("incomplete:")
    ]
    return decision.gated, flags, decision.confidence


def _scores(decision: Decision) -> dict[str, float]:
    return decision.probabilities or decision.scores or {}


def _answer(decision: Decision) -> str:
    if decision.error:
        return decision.error.partition(" ")[0]
    return repr(decision.action) + (f" with {list(decision.labels)}" if decision.labels else "")
