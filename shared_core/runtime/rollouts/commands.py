"""An operator's view of a bundle's rollout, and the commands that change it."""

from typing import Any, Literal, get_args

from shared_core.api.errors import InvalidInput, Unavailable, show, suggest
from shared_core.runtime.rollouts.fleet import Fleet, FleetState, Progress
from shared_core.runtime.rollouts.results import measurements

Command = Literal["pause", "resume", "promote", "rollback"]


def apply_command(fleet: Fleet, command: Command, reason: str = "") -> None:
    """Change the rollout that the running replicas hold.

    Raises:
        InvalidInput: The command is unknown, or does not fit the rollout's state.
        Unavailable: Redis is away.
    """
    if command not in (commands := get_args(Command)):
        raise InvalidInput(f"no command {show(command)}; {suggest(str(command), commands)}")
    state = reached(fleet.read())
    if not (rollouts := _held_rollouts(state)):
        raise InvalidInput(
            "no running replica has a candidate. To try one that was rolled back, change its "
            "version; to leave one that is now in the served folder, put the old bundle there"
        )
    for rollout in rollouts:
        changed = None
        while state.progress[rollout] != changed:  # again, if a replica took a step meanwhile
            changed = _changed(state, rollout, command, reason)
            state = reached(fleet.save(state, rollout, changed))


def reached(state: FleetState | None) -> FleetState:
    if state is None:
        raise Unavailable("Redis cannot be reached; check the setting redis_url, and try again")
    return state


def describe(state: FleetState) -> dict[str, list[dict[str, Any]]]:
    """Return the rollouts that replicas hold, the replicas, and past rollbacks, as plain data."""
    rollouts = [r for r in _held_rollouts(state) if state.progress[r].outcome != "rolled back"]
    rolled_back = [
        {"version": progress.version, "reason": progress.reason}
        for progress in state.progress.values()
        if progress.outcome == "rolled back"
    ]
    replicas = [
        {
            "replica": name,
            "serving": replica.version,
            "candidate": (progress := state.progress.get(replica.rollout or ""))
            and progress.version,
        }
        for name, replica in state.replicas.items()
    ]
    described = [_describe(state, rollout) for rollout in rollouts]
    return {"rollouts": described, "replicas": replicas, "rolled_back": rolled_back}


def _describe(state: FleetState, rollout: str) -> dict[str, Any]:
    progress, tally = state.progress[rollout], state.tally(rollout)
    holders = [replica for replica in state.replicas.values() if replica.rollout == rollout]
    mode = "canary" if any(replica.is_canary for replica in holders) else "shadow"
    return {
        "version": progress.version,
        "state": progress.outcome or mode,
        "paused": progress.is_paused and not progress.outcome,
        "share": progress.share,
        "compared": tally["compared"],
        **measurements(tally, tally),
        "waiting_for": None if progress.outcome else holders[0].waiting_for,
        "reason": progress.reason,
        "warning": holders[0].warning,
    }


def _held_rollouts(state: FleetState) -> list[str]:
    held = {replica.rollout for replica in state.replicas.values()}
    return [rollout for rollout in state.progress if rollout in held]


def _changed(state: FleetState, rollout: str, command: Command, reason: str) -> Progress:
    progress = state.progress[rollout]
    reason = f"by an operator: {reason}" if reason else "by an operator"
    if command == "rollback" and progress.outcome != "rolled back":
        return progress.revised(outcome="rolled back", share=0.0, reason=reason)
    if progress.outcome:
        raise InvalidInput(f"version {progress.version} is already {progress.outcome}")
    if command != "promote":
        return progress.revised(is_paused=command == "pause")
    if lacking := state.lacking(rollout):
        raise InvalidInput(
            f"version {progress.version} cannot be promoted until every replica has loaded it "
            f"beside the same bundle; these have not: {', '.join(lacking)}"
        )
    return progress.revised(outcome="promoted", share=1.0, reason=reason)
