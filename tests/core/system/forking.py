"""Programs that fork with a runtime loaded. Each gets a new process, free of pytest's threads."""

import faulthandler
import json
import multiprocessing
import os
import sys
import threading
import traceback
from pathlib import Path

import numpy as np

from laya_plugins import Runtime
from shared_core.models import scorers
from tests.bundles import write
from tests.waiting import until

HANG_SECONDS = 120
runtime = None


def in_child(work):
    """Fork, and fail if the child's work fails or hangs."""
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
        return
    try:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def decision_id(amount):
    return runtime.decide({"amount": amount}).id


def pool(folder, trace):
    """Print the id of every decision that the parent and its pool workers make."""
    global runtime
    with Runtime.load(folder, trace_dir=trace) as runtime:
        ids = [decision_id(1)]
        workers = multiprocessing.get_context("fork").Pool(2)
        ids += workers.map(decision_id, range(1000))
        workers.close()
        workers.join()
        ids.append(decision_id(2))
    print(json.dumps(ids))


def while_threads_decide(folder, settings):
    scorers.SECONDS_WORTH_A_THREAD = 0
    runtime, stop = Runtime.load(folder, **json.loads(settings)), threading.Event()

    def decide(random):
        amounts = random.choice([-1, 1], 64) * random.uniform(50, 90, 64) + 100
        records = [{"amount": amount, "user": "a", "event": str(amount)} for amount in amounts]
        expected = ["block" if amount > 100 else "allow" for amount in amounts]
        assert runtime.decide_many(records).actions == expected
        assert runtime.decide(records[0]).action == expected[0]
        runtime.stats()

    def keep_deciding(random):
        while not stop.is_set():
            decide(random)

    def decide_and_close():
        decide(np.random.default_rng())
        runtime.close()

    generators = map(np.random.default_rng, range(3))
    threads = [threading.Thread(target=keep_deciding, args=[random]) for random in generators]
    for thread in threads:
        thread.start()
    try:
        for _ in range(40):
            in_child(decide_and_close)
    finally:
        stop.set()


def watching(folder):
    runtime = Runtime.load(folder, watch=True, threads=2)

    def wait_for_the_new_rule():
        until(lambda: runtime.decide({"amount": 1}).action == "review")

    def change_the_rules():
        write(Path(folder), rules="rule r { when: amount > 0 then: force review }")
        wait_for_the_new_rule()

    in_child(change_the_rules)
    wait_for_the_new_rule()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
