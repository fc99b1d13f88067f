import onnxruntime
import pytest

from laya_plugins import BundleError, Unavailable
from shared_core.models import onnx_model, onnx_session
from tests.bundles import fragile, rung, spy

HAS_CUDA = onnx_session.CUDA in onnxruntime.get_available_providers()
without_cuda = pytest.mark.skipif(HAS_CUDA, reason="CUDA works here")


def amounts(*values):
    return [{"amount": value} for value in values]


@without_cuda
def test_a_rung_that_cannot_load(load, caplog):
    runtime = load({"rungs": ["cuda", "cpu"]})
    assert runtime.rungs["cuda"].startswith("down: this build of ONNX Runtime has no CUDAExecution")
    assert "rung cuda is down" in caplog.text
    assert runtime.decide({"amount": 1}).rung == "cpu"
    with pytest.raises(BundleError, match="no rung can run the model: cuda is down"):
        load({"rungs": ["cuda"]})


@without_cuda
def test_a_provider_that_loads_but_leaves_the_work_on_the_cpu(load, monkeypatch):
    # The CPU build has this provider, which takes none of the standard operators.
    monkeypatch.setitem(onnx_model.PROVIDERS, "cuda", "AzureExecutionProvider")
    runtime = load()
    assert "would leave Gemm, Softmax on the CPU" in runtime.rungs["cuda"]
    assert runtime.decide({"amount": 1}).rung == "compiled"


def test_a_batch_that_fails_on_one_rung_is_answered_by_the_next(load, monkeypatch, caplog):
    monkeypatch.setitem(onnx_model.PROVIDERS, "cuda", onnx_session.CPU)
    runtime = load()
    assert runtime.decide({"amount": 5}).rung == "cuda"
    calls = []

    def out_of_memory(batch, rows):
        calls.append(len(rows))
        raise MemoryError

    rung(runtime).score = out_of_memory
    decisions = runtime.decide_many(amounts(*range(10, 74)))
    assert {(d.source, d.rung, d.action) for d in decisions} == {("model", "compiled", "allow")}
    assert calls in ([64], [64, 1]), "a GPU that is out of memory is not retried row by row"
    assert "rung cuda is demoted (memory)" in caplog.text


def test_only_the_failing_rows_go_to_the_next_rung(load):
    runtime = load(
        onnx=fragile(),
        fallback_actions=["review", "block"],
        rules="rule r { when: amount == 7000 then: forbid review }",
    )
    decisions = runtime.decide_many(amounts(1, 5000, 200, -1, 7000, 2))
    assert decisions.actions == ["allow", "review", "block", "review", "block", "allow"]
    assert [d.rung for d in decisions] == ["cpu", "rules", "cpu", "rules", "rules", "cpu"]
    assert (decisions[1].source, decisions[1].confidence) == ("fallback", None)


@pytest.mark.parametrize(
    "parts", [{}, {"fallback_actions": ["review"], "settings": {"rungs": ["cpu"]}}]
)
def test_no_answer_without_the_rules_rung(load, parts):
    with pytest.raises(Unavailable, match="row 1: no rung"):
        load(onnx=fragile(), **parts).decide_many(amounts(1, 5000))


def test_the_rules_rung_alone(load):
    decision = load({"rungs": ["rules"]}, fallback_actions=["review"]).decide({"amount": 1})
    assert (decision.action, decision.source, decision.rung) == ("review", "fallback", "rules")


def test_the_model_sees_at_most_batch_rows(load):
    runtime = load({"batch_rows": 64})
    calls = spy(runtime)
    assert None not in runtime.decide_many(amounts(*range(4096))).actions
    assert calls == [64] * 64
