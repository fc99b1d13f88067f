"""Tests of packing PyTorch modules and models from the Hugging Face hub."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from laya_plugins import LayaClassifier, LayaError, Runtime, pack
from tests import checkpoints, data

checkpoints.need("torch", "transformers")
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def test_a_packed_module_matches_pytorch(tmp_path):
    torch.manual_seed(0)
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    layers = [
        torch.nn.Linear(64, 32),
        torch.nn.BatchNorm1d(32),
        torch.nn.ReLU(),
        torch.nn.Dropout(),
    ]
    module = torch.nn.Sequential(*layers, torch.nn.Linear(32, 10))
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(x[:900].float()), y[:900]).backward()
        optimizer.step()
    runtime = Runtime.load(pack(module, data=x[:900].numpy(), out=tmp_path / "digits"))
    assert module.training, "the caller's module is left as it was"
    expected = module.eval()(x[900:].float()).argmax(axis=1).tolist()
    assert runtime.decide_many(x[900:].numpy()).actions == list(map(str, expected))


def test_a_sequence_classifier_by_name(tmp_path):
    sample = ["A joy from start to finish.", "Dull.", "I have seen worse, but not by much."]
    runtime = Runtime.load(pack(SST2, data=sample, out=tmp_path / "sentiment"))
    held_out = ["What a waste of an evening!", "Superb", "good " * 600]
    decisions = runtime.decide_many([{"text": text} for text in held_out])
    expected = transformers.pipeline("text-classification", SST2)(held_out, truncation=True)
    assert decisions.actions == [answer["label"] for answer in expected]
    assert np.allclose([d.confidence for d in decisions], [a["score"] for a in expected], atol=1e-4)
    assert [decision.flags for decision in decisions] == [(), (), ("truncated",)]


def test_chinese_through_a_multilingual_encoder(tmp_path):
    frame = data.chinese()[:400]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MULTILINGUAL)
    encoder = transformers.AutoModel.from_pretrained(MULTILINGUAL)
    ids, embeddings = tokenizer(list(frame["text"]))["input_ids"], np.empty((400, 384), np.float32)
    for rows in frame.groupby(np.array(list(map(len, ids)))).indices.values():  # no padding
        with torch.no_grad():
            embeddings[rows] = encoder(torch.tensor([ids[row] for row in rows]))[0].mean(axis=1)
    head = LogisticRegression(max_iter=500).fit(embeddings[:300], frame["label"][:300])
    out = pack(head, encoder=MULTILINGUAL, data=frame[:30], label="label", out=tmp_path / "意图")
    actions = Runtime.load(out).decide_many(frame[300:]).actions
    assert actions == head.predict(embeddings[300:]).tolist()
    assert np.mean(actions == frame["label"][300:]) > 0.6


def test_laya_classifier_caches_a_module():
    torch.manual_seed(0)
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout()), torch.randn(30, 4)
    cached = LayaClassifier(module, model_version="v1")
    with pytest.raises(LayaError, match="training mode"):
        cached.predict(x)
    expected = module.eval()(x).softmax(dim=1).detach()
    for inputs in (x, x.numpy(), x.double().numpy()):
        assert np.allclose(cached.predict_proba(inputs), expected, atol=1e-6)
    assert cached.stats()["cache"]["misses"] == 30
