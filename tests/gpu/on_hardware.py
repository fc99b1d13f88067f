"""What only a real GPU can show, with PyTorch built for CUDA. Run it after `on_device.py`."""

import numpy as np
import pytest

from laya_plugins import Runtime, pack
from tests import checkpoints
from tests.gpu.on_device import SETTINGS
from tests.trees import classifier_bundle

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA")


def test_a_checkpoint_answers_as_laya_does_on_the_cpu(tmp_path):
    laya, question = pytest.importorskip("laya"), checkpoints.CHOICE
    source = checkpoints.tiny(tmp_path / "tiny")
    agent = laya.load(str(source), device="cpu")
    expected = [checkpoints.upstream(agent, state, question)[0] for state in checkpoints.STATES]
    runtime = Runtime.load(pack(source, question=question, out=tmp_path / "packed"), **SETTINGS)
    decisions = runtime.decide_many([{"state": state} for state in checkpoints.STATES])
    assert {decision.rung for decision in decisions} == {"cuda"}, runtime.rungs
    assert np.allclose(decisions.probabilities, expected, 0, 2e-4)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # freeing fails too
def test_after_a_fatal_error_the_cpu_serves(tmp_path):
    """This is the last test, because its process cannot use the GPU afterwards."""
    classifier = classifier_bundle(tmp_path, trees=9)
    runtime = Runtime.load(classifier.folder, cuda_min_rows=4, **SETTINGS)
    before = runtime.decide_many(records := classifier.records(50))
    with pytest.raises(RuntimeError, match="assert"):
        torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].item()
    after = runtime.decide_many(records)
    assert [{d.rung for d in both} - {"rules"} for both in (before, after)] == [
        {"cuda"},
        {"compiled"},
    ]
    assert after.actions == before.actions
    assert runtime.rungs["cuda"].startswith("down: fatal: ")
