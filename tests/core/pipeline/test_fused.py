"""The stages as one native call, against the same stages one by one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import Runtime
from shared_core.pipeline import executor, fused
from shared_core.pipeline.executor import run_stages
from tests.bundles import essence, feature, linear, rule_only, write
from tests.core.pipeline.test_executor import counters, decide_on_server, outcome

RULES = """
rule large { when: amount > 150 if_missing: match then: forbid allow }
rule both { when: amount * tier > 400 if_missing: skip then: force review }
rule none { when: tier == 9 then: forbid [allow, block, review] }
"""
STRING_RULE = 'rule listed { when: user == "b" || user contains "x" then: force block }'
NUMBERS = [rule_only("tier"), feature("amount", optional=True, max=1000)]
SCHEMAS = {
    "numbers": {"features": NUMBERS, "rules": RULES},
    "encoded": {"features": [NUMBERS[0], NUMBERS[1] | {"mean": 2, "std": 0.99}], "rules": RULES},
    "strings": {"features": [*NUMBERS, feature("user", "id")], "rules": RULES + STRING_RULE},
}
# A missing amount makes the model give NaN, and 5000 is invalid.
USUAL = st.tuples(st.integers(0, 3), st.sampled_from([1.0, 95.0, 101.0, 160.0]))
UNUSUAL = st.tuples(st.sampled_from([0, 9]), st.sampled_from([1.0, np.nan, 5000.0]))
ROWS = st.lists(USUAL, max_size=40) | st.lists(USUAL | UNUSUAL, max_size=9)


def load(folder, schema="numbers", is_fused=True, **settings):
    parts = {"onnx": linear([[0, 0.05]], [0, -5]), "cache": {"mode": "off"}} | SCHEMAS[schema]
    gates = [{"when": "confidence < 0.6", "action": "review", "flag": "unsure"}]
    runtime = Runtime.load(
        write(folder, gate=gates, fallback_actions=["block"], **parts), **settings
    )
    assert runtime._current().fused
    if not is_fused:
        runtime._registry.current = runtime._current().replace()
    return runtime


def inputs(schema, rows):
    """The same rows in each form that the schema takes."""
    records = [{"tier": t, "amount": a, "user": "abx"[int(t) % 3]} for t, a in rows]
    array = np.reshape(rows, (-1, 2)).astype(np.float64)
    arrays = [array, array.astype(np.float32), np.asfortranarray(array)]
    return [records, *arrays] if schema != "strings" else [records]


@given(st.sampled_from(list(SCHEMAS)), ROWS, st.sampled_from([1, 7, 512]), st.integers(1, 3))
def test_fused_stages_agree_with_the_stages_one_by_one(
    tmp_path_factory, schema, rows, size, threads
):
    folder = tmp_path_factory.mktemp("fused")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "SECONDS_WORTH_A_THREAD", 0)
        fast = load(folder, schema, batch_rows=size, threads=threads)
    plain = load(folder, schema, is_fused=False)
    for data in inputs(schema, rows):
        for errors in ("raise", "keep"):
            assert outcome(fast.decide_many, data, errors) == outcome(
                plain.decide_many, data, errors
            )
        assert outcome(decide_on_server, fast, data) == outcome(decide_on_server, plain, data)
        for record in data[:3]:
            assert outcome(fast.decide, record) == outcome(plain.decide, record)
    assert counters(fast) == counters(plain)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_usual_requests_never_take_the_slow_way(tmp_path, monkeypatch, schema):
    runtime = load(tmp_path, schema, batch_rows=2)
    monkeypatch.delattr(executor, "_run_one_by_one")
    for data in inputs(schema, [(0, 1), (0, 160), (3, 160), (0, 101)]):
        assert runtime.decide_many(data).actions == ["allow", "block", "review", "review"]
        assert runtime.decide(data[1]).action == "block"


def test_the_cache_is_skipped_only_while_it_is_bypassed(load):
    runtime = load()
    assert [runtime.decide({"amount": 1}).source for _ in range(2)] == ["model", "exact"]
    runtime._current().cache.rows_to_bypass = 2
    assert [runtime.decide({"amount": 1}).source for _ in range(3)] == ["model", "model", "exact"]


@pytest.mark.parametrize("rows", [1, 2000])
def test_timestamps_are_in_order_and_within_the_call(tmp_path, rows):
    pipeline = load(tmp_path, threads=2)._current()
    batch, before = pipeline.parser.many(np.ones((rows, 2))), executor.perf_counter()
    run_stages(pipeline, batch)
    times = [before, *batch.timestamps, executor.perf_counter() + 1e-6]
    assert times == sorted(times)
    assert batch.model_seconds == pytest.approx(times[3] - times[2], abs=1e-6)


def test_threads_that_share_a_runtime_get_their_own_answers(tmp_path):
    runtime, random = load(tmp_path, "encoded", threads=2), np.random.default_rng(0)
    batches = [random.uniform(0, [3, 200], (size, 2)) for size in [1, 9, 600, 3000] * 8]

    def decide(batch):
        return runtime.decide_many(batch).probabilities.tobytes(), essence(runtime.decide(batch[0]))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decide, batches)) == list(map(decide, batches))


def test_a_caller_may_change_its_array_after_the_call(tmp_path):
    decisions = load(tmp_path).decide_many(array := np.array([[0, 160.0], [0, 1.0]]))
    array[:] = np.nan
    assert [(d.action, d.rules) for d in decisions] == [("block", ("large",)), ("allow", ())]


def test_probabilities_do_not_keep_the_batch_in_memory(tmp_path):
    assert load(tmp_path).decide_many(np.ones((9, 2))).probabilities.base is None


def test_a_large_batch_is_decided_while_python_exits(bundle):
    program = f"""if True:
        import atexit, numpy, laya_plugins
        runtime = laya_plugins.Runtime.load({str(bundle(cache={"mode": "off"}))!r}, threads=2)
        atexit.register(lambda: print(set(runtime.decide_many(numpy.ones((99_999, 1))).actions)))"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "{'allow'}\n", result.stderr


def test_a_wide_model_keeps_little_scratch_memory(bundle):
    weights = np.random.default_rng(0).normal(size=(12_000, 2))
    features = [feature("word", "category", encoding="hashed", size=len(weights))]
    folder = bundle(onnx=linear(weights, [0, 0]), features=features, cache={"mode": "off"})
    compiled, cpu = (Runtime.load(folder, rungs=[rung]) for rung in ("compiled", "cpu"))
    records = [{"word": str(n)} for n in range(600)]
    expected = cpu.decide_many(records).probabilities
    assert np.allclose(compiled.decide_many(records).probabilities, expected, 0, 1e-6)
    assert len(compiled._current().fused._scratch.memory) < 25e6
