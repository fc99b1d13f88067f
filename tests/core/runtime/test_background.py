"""One exception does not end reloads, canaries or snapshots, and a hang does not block a stop."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from laya_plugins import Runtime, Unavailable
from shared_core.runtime.folder_watch import FolderWatch
from shared_core.runtime.rollouts.rollout import Rollout
from shared_core.stages.cache.snapshots import Snapshots
from shared_core.system import tasks
from tests.bundles import write
from tests.commands import report
from tests.platforms import faulty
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


def test_a_reload_that_hangs_does_not_keep_close_from_sealing_the_trace(
    bundle, tmp_path, monkeypatch
):
    monkeypatch.setattr("shared_core.runtime.registry.CLOSE_WAIT_SECONDS", 0)
    folder = bundle(**faulty.parts(control := tmp_path / "fault"))
    runtime = Runtime.load(folder, model=f"{faulty.__name__}:load", trace_dir=tmp_path / "trace")
    runtime.decide({"amount": 1})
    control.write_text("hang")
    with ThreadPoolExecutor(2) as pool:
        pool.submit(runtime.reload, folder)
        try:
            until((tmp_path / "hanging").exists)
            until(pool.submit(runtime.close).done)
        finally:
            control.unlink()
    assert report("audit", "verify", tmp_path / "trace", "--sealed")["unsealed"] == 0
    with pytest.raises(Unavailable, match="closed"):
        runtime.decide({"amount": 1})


def test_a_canary_continues_after_an_exception(bundle, fail_once):
    fail_once(Rollout, "compare_samples")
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
