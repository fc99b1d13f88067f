"""Every way of sending a record gives the same decision, or the same error."""

import asyncio

import numpy as np
import pandas as pd
import pytest
from hypothesis import given

from laya_plugins import LayaError, Runtime
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving.service import Service
from tests.bundles import AMOUNT, essence, rule_only
from tests.core.pipeline.test_invariants import CACHES, RECORDS, RULES, runtime_for


def outcome(call, *arguments):
    """Return a call's decisions in comparable form, or the type and text of its error."""
    try:
        answer = call(*arguments)
    except LayaError as error:
        return type(error), str(error)
    return [essence(answer)] if hasattr(answer, "action") else list(map(essence, answer))


def decide_on_server(runtime, records):
    return asyncio.run(Endpoint(Service([runtime])).decide_many(records, None, "raise"))


def counters(runtime):
    """The metrics that do not depend on time."""
    metrics = runtime.stats()["metrics"]
    return {
        name: series
        for name, series in metrics.items()
        if name.endswith("_total") and "stage" not in name
    }


@given(RULES, RECORDS, CACHES)
def test_decide_decide_many_and_the_server_agree(tmp_path_factory, rules, records, cache):
    one, many, server = (runtime_for(tmp_path_factory, rules, cache) for _ in range(3))
    for record in records:
        expected = outcome(many.decide_many, [record])
        assert outcome(one.decide, record) == expected
        assert outcome(decide_on_server, server, [record]) == expected
    assert counters(one) == counters(many) == counters(server)


BAD_RECORDS = [{"amount": "x"}, {}, {"amount": 1, "tier": 9}, "text", None, [1, 2, 3], np.ones(3)]
BAD_BATCHES = [
    *([{"amount": 1, "tier": 1}, record] for record in BAD_RECORDS),
    [{"amount": 1, "tier": 9}, {"amount": "x"}],
    pd.DataFrame([[1, 2, 3]], columns=["amount", "amount", "tier"]),
    np.ones((2, 3)),
    {"amount": 1},
]


@pytest.mark.parametrize("rollout", ["shadow", "canary"])
def test_a_rollout_does_not_change_which_error_a_caller_gets(bundle, rollout):
    parts = {
        "features": [AMOUNT, rule_only("tier")],
        "rules": "rule none { when: tier == 9 then: forbid [allow, block, review] }",
    }
    without_candidate = Runtime.load(bundle(**parts))
    candidate = bundle(version="v2", **parts)
    with_candidate = Runtime.load(
        bundle(**parts), candidate=candidate, rollout=rollout, canary_steps=[0.5]
    )
    with without_candidate, with_candidate:
        for record in BAD_RECORDS:
            assert issubclass((expected := outcome(without_candidate.decide, record))[0], LayaError)
            assert outcome(with_candidate.decide, record) == expected
        for records in BAD_BATCHES:
            assert issubclass(
                (expected := outcome(without_candidate.decide_many, records))[0], LayaError
            )
            assert outcome(with_candidate.decide_many, records) == expected


def test_stages_are_in_the_order_of_their_timers(load):
    """Otherwise the metrics would report negative durations."""
    timers = [timer for timer, _, _ in load()._current().stages]
    assert timers == sorted(timers)
