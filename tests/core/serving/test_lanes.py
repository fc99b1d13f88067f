"""Quick requests do not wait for slow ones."""

import asyncio
import threading

from laya_plugins import InvalidInput
from shared_core.api.options import RequestOptions
from shared_core.serving.batcher import Batcher
from shared_core.serving.dispatch import answer_by_lane
from shared_core.serving.service import Service
from tests import texts
from tests.bundles import rung

LONG, CACHED = "refund " * 400, "thanks " * 400


def admit(service, text):
    request = service.admit(None, [{"text": text}], {}, RequestOptions())
    request.size = len(text)
    return request


def test_a_hit_and_a_short_text_are_answered_while_a_long_text_runs(load):
    runtime, has_started, may_end = (
        load(**texts.classifier_parts()),
        *(threading.Event() for _ in "ab"),
    )
    runtime.decide({"text": CACHED})
    score = rung(runtime).score

    def held_if_long(batch, rows):
        if LONG in batch.cells[rows[0]]:
            has_started.set()
            may_end.wait(60)
        return score(batch, rows)

    async def send():
        service, batcher = Service([runtime]), Batcher(runtime._settings)
        long = asyncio.create_task(batcher.submit(admit(service, LONG)))
        await asyncio.to_thread(has_started.wait, 60)
        quick = [await batcher.submit(admit(service, text)) for text in (CACHED, "thanks")]
        was_running = not long.done()
        may_end.set()
        return was_running, [(d[0].source, d[0].action) for d in (*quick, await long)]

    rung(runtime).score = held_if_long
    expected = [("exact", "allow"), ("model", "allow"), ("model", "block")]
    assert asyncio.run(send()) == (True, expected)
    assert runtime.stats()["cache"]["hits"] == 1


def test_a_platforms_batch_is_answered_quickest_first(load):
    (runtime := load(**texts.classifier_parts())).decide({"text": CACHED})
    entries = [admit(Service([runtime]), text) for text in (LONG, "thanks", CACHED, "refund")]
    lanes = list(answer_by_lane([*entries, error := InvalidInput("bad")]))
    assert [(is_last, sorted(answers)) for is_last, answers in lanes] == [
        (False, [2, 4]),
        (False, [1, 3]),
        (True, [0]),
    ]
    assert list(answer_by_lane([error])) == [(True, {0: error})]
