import multiprocessing
import os
import signal

import numpy as np

from laya_plugins import Runtime
from shared_core.system import drafts


def die_during_a_snapshot(folder, snapshots):
    runtime = Runtime.load(folder, snapshot_dir=snapshots)
    runtime.decide({"amount": 1})
    np.savez = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    runtime.close()


def test_the_next_start_deletes_the_draft_of_a_killed_process(bundle, tmp_path):
    arguments = bundle(cache={"bypass": "never"}), tmp_path / "snapshots"
    child = multiprocessing.get_context("fork").Process(None, die_during_a_snapshot, args=arguments)
    child.start(), child.join()
    assert len(list(arguments[1].glob(".draft-*"))) == 1
    Runtime.load(arguments[0], snapshot_dir=arguments[1]).close()
    assert not list(arguments[1].iterdir())


def test_a_draft_that_is_being_written_is_left_alone(tmp_path):
    with drafts.draft_folder(tmp_path) as first, drafts.draft_folder(tmp_path) as second:
        drafts.remove_abandoned(tmp_path)
        assert {*tmp_path.iterdir()} == {first, second}
    assert not list(tmp_path.iterdir())
