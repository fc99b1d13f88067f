"""Tests of packing sentence encoders, compared with their own libraries' results."""

import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from laya_plugins import LayaError, Runtime, pack
from tests import checkpoints

checkpoints.need("torch", "transformers", "sentence_transformers")
torch, transformers, sentence_transformers = map(
    pytest.importorskip, ("torch", "transformers", "sentence_transformers")
)

WORDS = ["refund", "card", "late", "thanks", "broken", "order", "lost", "great"]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 1 + seed % 24)) for seed in range(500)]
LABELS = [WORDS.index(text.split()[-1]) % 3 for text in TEXTS]


def save_encoder(folder, pooling="mean", side="right", seed=0):
    """Save a small random BERT encoder that reads at most 12 tokens."""
    torch.manual_seed(seed)
    vocabulary = {
        w: index for index, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    }
    tokenizer = transformers.BertTokenizer(vocabulary, truncation_side=side, model_max_length=12)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(vocabulary), **sizes, initializer_range=0.3)
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained(folder / "bert")
    encoder = sentence_transformers.SentenceTransformer(str(folder / "bert"), device="cpu")
    encoder[1] = type(encoder[1])(32, pooling)
    encoder.save(str(folder / "encoder"))
    return encoder, folder / "encoder"


def train_head(encoder):
    return LogisticRegression(max_iter=500).fit(encoder.encode(TEXTS[:300]), LABELS[:300])


def assert_same(out, head, encoder):
    decisions = Runtime.load(out).decide_many([{"text": text} for text in TEXTS[300:]])
    expected = head.predict_proba(encoder.encode(TEXTS[300:]))
    np.testing.assert_allclose(decisions.probabilities, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("pooling", "side"),
    [("cls", "right"), ("max", "right"), ("lasttoken", "right"), ("mean", "left")],
)
def test_pooling_and_truncation_side_match_the_encoder(tmp_path, pooling, side):
    encoder, folder = save_encoder(tmp_path, pooling, side)
    head = train_head(encoder)
    assert_same(pack(head, encoder=folder, data=TEXTS[:5], out=tmp_path / "m"), head, encoder)


def test_a_pooling_that_is_misread_fails_the_proof(tmp_path, monkeypatch):
    encoder, folder = save_encoder(tmp_path, "max")
    monkeypatch.setattr("laya_plugins.build.pack.text_models._POOLINGS", {"max": "mean"})
    with pytest.raises(LayaError, match="the bundle differs"):
        pack(train_head(encoder), encoder=folder, data=TEXTS[:5], out=tmp_path / "m")


def test_an_unsupported_pooling_is_refused(tmp_path):
    encoder, folder = save_encoder(tmp_path, "weightedmean")
    with pytest.raises(LayaError, match="pools by weightedmean"):
        pack(train_head(encoder), encoder=folder, data=TEXTS[:5], out=tmp_path / "m")


def test_a_hub_model_whose_weights_are_in_a_second_file(tmp_path, monkeypatch):
    encoder, folder = save_encoder(tmp_path)
    head = train_head(encoder)
    graph = onnx.load(
        pack(head, encoder=folder, data=TEXTS[:5], out=tmp_path / "a") / "encoder.onnx"
    )
    (folder / "onnx").mkdir()
    options = {"save_as_external_data": True, "location": "model.onnx_data"}
    onnx.save(graph, folder / "onnx/model.onnx", **options)

    def download(name, allow_patterns):
        """Imitate the hub's client: fetch only the requested files, as links to blobs."""
        from huggingface_hub.utils import filter_repo_objects

        files = [str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()]
        for index, file in enumerate(filter_repo_objects(files, allow_patterns=allow_patterns)):
            (link := tmp_path / "snapshot" / file).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(shutil.copy(folder / file, tmp_path / f"blob{index}"))
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert_same(
        pack(head, encoder="team/encoder", data=TEXTS[:5], out=tmp_path / "b"), head, encoder
    )


def test_packing_with_the_wrong_encoder_warns_of_near_chance_accuracy(tmp_path, logged):
    (encoder, right), (_, wrong) = (
        save_encoder(tmp_path / n, "lasttoken", "left", s) for s, n in enumerate("ab")
    )
    labels = [text.count("refund") > text.count("late") for text in (t[-40:] for t in TEXTS)]
    head = LogisticRegression(max_iter=999, C=100).fit(encoder.encode(TEXTS), labels)
    records = [{"text": t, "y": y} for t, y in zip(TEXTS, labels, strict=True)]
    for folder, warnings in ((right, 0), (wrong, 1)):
        pack(head, encoder=folder, data=records, label="y", out=folder.parent / "m")
        assert sum("near chance" in line for line in logged()) == warnings


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_prefix_and_joined_columns_match_the_encoder(tmp_path, is_saved):
    encoder, folder = save_encoder(tmp_path)
    if is_saved:
        encoder.prompts, encoder.default_prompt_name = {"query": "order "}, "query"
        encoder.save(str(folder))
    frame = pd.DataFrame({"body": TEXTS, "subject": [*WORDS, None, ""] * 50})
    joined = (frame["subject"].fillna("") + " " + frame["body"]).tolist()
    embeddings = encoder.encode(joined, prompt="order ")
    head = LogisticRegression(max_iter=500).fit(embeddings, LABELS)
    options = {"text": "subject+body", "prefix": None if is_saved else "order "}
    out = pack(head, encoder=folder, data=frame[:50], out=tmp_path / "m", **options)
    scores = Runtime.load(out).decide_many(frame).probabilities
    np.testing.assert_allclose(scores, head.predict_proba(embeddings), atol=1e-4)


def test_a_pair_matches_the_cross_encoder(tmp_path):
    save_encoder(tmp_path)
    classifier = transformers.BertForSequenceClassification.from_pretrained(
        tmp_path / "bert", num_labels=3
    )
    classifier.save_pretrained(tmp_path / "bert")
    frame = pd.DataFrame({"hypothesis": ["", *TEXTS[:199]], "premise": TEXTS[205:405]})
    with pytest.raises(LayaError, match="--text premise --text hypothesis"):
        pack(tmp_path / "bert", data=frame, out=tmp_path / "m")
    out = pack(
        tmp_path / "bert", data=frame[:50], text=["premise", "hypothesis"], out=tmp_path / "m"
    )
    pairs = list(zip(frame["premise"], frame["hypothesis"], strict=True))
    original = sentence_transformers.CrossEncoder(str(tmp_path / "bert"), device="cpu")
    expected = original.predict(pairs, apply_softmax=True)
    assert np.ptp(expected, axis=0).max() > 0.1
    np.testing.assert_allclose(
        Runtime.load(out).decide_many(frame).probabilities, expected, atol=1e-4
    )
