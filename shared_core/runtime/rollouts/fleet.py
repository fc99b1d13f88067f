"""What the replicas of one bundle share about its rollouts. `docs/redis.md` has the format."""

from collections import defaultdict
from typing import Literal, Self

import msgspec

from shared_core.runtime.rollouts.results import Tally
from shared_core.system.redis_connection import RedisConnection
from shared_core.system.shared_hash import Contents, RedisHash, SharedHash, Update

FORMAT = 1
SILENT_SECONDS = 10.0
"""A replica that has not reported for this long counts as gone."""
ABANDONED_SECONDS = 600.0
"""A rollout that none of the running replicas has held for this long is forgotten."""


class Replica(msgspec.Struct, frozen=True):
    """What one replica reports about itself."""

    serving: str
    """The digest of the bundle that answers the records which no canary takes."""
    version: str
    rollout: str | None = None
    """The id of the rollout whose two bundles it has loaded: their digests, joined by a colon."""
    is_canary: bool = False
    waiting_for: str | None = None
    warning: str | None = None


class Progress(msgspec.Struct, frozen=True):
    """The state of one rollout."""

    version: str
    """The candidate's."""
    revision: int = 0
    outcome: Literal["promoted", "rolled back"] | None = None
    reason: str | None = None
    is_paused: bool = False
    step: int = 0
    share: float = 0.0
    step_began_at: float = 0.0
    tally_before_step: dict[str, int] = {}

    def revised(self, **changes: object) -> "Progress":
        return msgspec.structs.replace(self, revision=self.revision + 1, **changes)


def candidate_of(rollout_id: str) -> str:
    return rollout_id.partition(":")[2]


class FleetState:
    """One reading of the shared hash."""

    def __init__(self, contents: Contents) -> None:
        self.now, self.fields = contents
        by_kind: dict[str, dict[str, str]] = defaultdict(dict)
        for field, value in self.fields.items():
            kind, _, name = field.partition(" ")
            by_kind[kind][name] = value
        self._ages = {name: self.now - float(time) for name, time in by_kind["seen"].items()}
        self._tallies = by_kind["tally"]
        self.replicas = {
            name: msgspec.json.decode(report, type=Replica)
            for name, report in sorted(by_kind["replica"].items())
            if self._ages[name] < SILENT_SECONDS
        }
        self.progress = {
            rollout: msgspec.json.decode(value, type=Progress)
            for rollout, value in by_kind["progress"].items()
        }

    def tally(self, rollout: str, without: str | None = None) -> Tally:
        """Add up a rollout's results, over every replica that has taken part except `without`."""
        total = Tally()
        for name, counts in self._tallies.items():
            if name.startswith(rollout) and name != f"{rollout} {without}":
                total.update(msgspec.json.decode(counts))
        return total

    def rollback_of(self, candidate: str) -> Progress | None:
        """Return the rollout in which a candidate was rolled back, against any serving bundle."""
        found = (p for rollout, p in self.progress.items() if candidate_of(rollout) == candidate)
        return next((progress for progress in found if progress.outcome == "rolled back"), None)

    def served_promotions(self) -> dict[str, Progress]:
        """Return the promoted rollouts whose candidate some replica is serving."""
        served = {replica.serving for replica in self.replicas.values()}
        return {
            rollout: progress
            for rollout, progress in self.progress.items()
            if progress.outcome == "promoted" and candidate_of(rollout) in served
        }

    def lacking(self, rollout: str) -> list[str]:
        """Name the replicas that have not loaded both of a rollout's bundles."""
        return [name for name, replica in self.replicas.items() if replica.rollout != rollout]

    def unable_to_roll_back(self) -> list[str]:
        """Name the replicas that serve a rolled-back candidate as their own bundle."""
        idle = ((name, r) for name, r in self.replicas.items() if not r.rollout)
        return [name for name, replica in idle if self.rollback_of(replica.serving)]

    def abandoned_fields(self) -> list[str]:
        """Return the fields of replicas and rollouts that are long gone. Rollbacks are kept."""
        gone = {name for name, age in self._ages.items() if age > ABANDONED_SECONDS}
        gone -= self.served_promotions().keys()
        kept = {f"progress {r}" for r, p in self.progress.items() if p.outcome == "rolled back"}
        return [field for field in self.fields.keys() - kept if field.split(" ")[1] in gone]


class Fleet:
    """Reads and writes the shared hash. Each method returns None while Redis is away."""

    def __init__(self, shared: SharedHash) -> None:
        self.shared = shared

    @classmethod
    def in_redis(cls, redis: RedisConnection, bundle_name: str) -> Self:
        return cls(RedisHash(redis, f"laya:rollout:{FORMAT}:{bundle_name}"))

    def read(self) -> FleetState | None:
        return self._update(Update())

    def report(self, name: str, replica: Replica, tally: Tally) -> FleetState | None:
        """Write a replica's report. Its tally is a total, so writing it twice does no harm."""
        put, stamp = {f"replica {name}": _encode(replica)}, [f"seen {name}"]
        if replica.rollout:
            put[f"tally {replica.rollout} {name}"] = _encode(dict(tally))
            stamp.append(f"seen {replica.rollout}")
        return self._update(Update(put, stamp))

    def save(self, seen: FleetState, rollout: str, progress: Progress) -> FleetState | None:
        """Write a rollout's progress, unless someone else has changed it since `seen`."""
        field = f"progress {rollout}"
        expect = {field: seen.fields.get(field, "")}
        return self._update(Update({field: _encode(progress)}, expect=expect))

    def leave(self, name: str) -> None:
        self.delete([f"replica {name}", f"seen {name}"])

    def delete(self, fields: list[str]) -> None:
        if fields:
            self._update(Update(delete=fields))

    def _update(self, update: Update) -> FleetState | None:
        contents = self.shared.update(update)
        return FleetState(contents) if contents else None


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()
