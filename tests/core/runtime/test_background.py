"""One exception does not end reloads, canaries or snapshots."""

import pytest

from laya_plugins import Runtime
from shared_core.runtime.folder_watch import FolderWatch
from shared_core.runtime.rollout import Rollout
from shared_core.stages.cache.snapshots import Snapshots
from shared_core.system import tasks
from tests.bundles import write
from tests.waiting import until


@pytest.fixture
def fail_once(monkeypatch, caplog):
    """Makes a method raise on its next call, and checks at teardown that this was logged."""
    monkeypatch.setattr(tasks, "RETRY_SECONDS", 0)

    def inject(owner, name):
        real = getattr(owner, name)

        def failing(*_):
            monkeypatch.setattr(owner, name, real)
            raise ZeroDivisionError("injected")

        monkeypatch.setattr(owner, name, failing)

    yield inject
    assert [str(r.exc_info[1]) for r in caplog.get_records("call") if r.exc_info] == ["injected"]


def test_reloads_continue_after_an_exception(bundle, fail_once):
    fail_once(FolderWatch, "poll_for_change")
    with Runtime.load(folder := bundle(), watch=True) as runtime:
        write(folder, version="v2")
        until(lambda: runtime.version == "v2")


def test_a_canary_continues_after_an_exception(bundle, fail_once):
    fail_once(Rollout, "advance")
    settings = {"rollout": "canary", "canary_steps": [0.5], "canary_hold_seconds": 0.01}
    records = [{"amount": amount} for amount in range(64)]
    with Runtime.load(
        bundle(), candidate=bundle(version="v2"), shadow_share=1, **settings
    ) as runtime:
        until(lambda: runtime.decide_many(records) and runtime.version == "v2")


def test_snapshots_continue_after_an_exception(bundle, fail_once, tmp_path):
    fail_once(Snapshots, "save")
    with Runtime.load(bundle(), snapshot_dir=tmp_path / "saved", snapshot_seconds=0.01) as runtime:
        runtime.decide({"amount": 1})
        until(lambda: list(tmp_path.glob("saved/[!.]*")))
