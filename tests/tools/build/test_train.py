import json
import shutil
import tomllib

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from laya_plugins import LayaError, Runtime, train
from tests import checkpoints
from tests.commands import report, run
from tests.core.test_samples import SAMPLES

checkpoints.need("torch")

SMALL = {"width": 16, "num_experts": 4, "epochs": 12}


def table(rows, seed=0):
    """Fraud is likely where a large amount meets one country, or an age is missing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "amount": random.lognormal(4, 1, rows),
            "country": random.choice(["CN", "DE", "US"], rows),
            "age": np.where(random.random(rows) < 0.1, np.nan, random.uniform(18, 80, rows)),
            "is_new": random.random(rows) < 0.5,
            "v": list(random.normal(size=(rows, 3))),
        }
    )
    odds = 4 * ((frame["amount"] > 80) & (frame["country"] == "DE")) + 3 * frame["age"].isna() - 2.5
    is_fraud = random.random(rows) < 1 / (1 + np.exp(-odds))
    return frame.assign(label=np.where(is_fraud, "fraud", "fine"))


HELD_OUT = table(2000, seed=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "fraud"
    page = folder.with_suffix(".html")
    return folder, train(table(3000), label="label", out=folder, report=page, **SMALL)


def scores(folder, frame=HELD_OUT):
    return Runtime.load(folder).decide_many(frame).probabilities


def test_it_learns_is_calibrated_and_gates(trained, tmp_path):
    folder, summary = trained
    assert roc_auc_score(HELD_OUT["label"] == "fraud", scores(folder)[:, 1]) > 0.8
    HELD_OUT.to_json(file := tmp_path / "held.json", orient="records")
    result = report("evaluate", folder, file, "--label", "label")
    assert result["calibration_error"] < 0.04
    assert 0.02 < result["set_aside"] < 0.09
    manifest = tomllib.loads((folder / "laya.toml").read_text())
    assert manifest["gate"] == [{"when": summary["suggested_gate"], "action": "review"}]
    assert min(summary["expert_usage"]) > 0.05
    assert not report("drift", folder, file)["drifted"]
    page = folder.with_suffix(".html").read_text()
    for heading in ("Learning curves", "Reliability", "Accuracy against coverage", "Expert usage"):
        assert f"<h2>{heading}</h2>" in page


@pytest.mark.parametrize(("top_k", "iterations"), [(2, 2), (1, 1), (4, 3)])
def test_the_bundle_matches_the_network_at_any_batch_size(trained, tmp_path, top_k, iterations):
    import torch

    from laya_plugins.build.train import storage
    from laya_plugins.build.train.inputs import NetworkInputs

    routing = {"router_top_k": top_k, "num_iterations": iterations}
    train(from_bundle=trained[0], out=(folder := tmp_path / "other"), **routing)
    network, runtime = storage.read(folder)[0], Runtime.load(folder)
    with torch.no_grad():
        expected = network.to_outputs(
            network.forward_dense(NetworkInputs(folder).encode(HELD_OUT, "")).iteration_scores[-1]
        ).softmax(1)
    np.testing.assert_allclose(scores(folder), expected, atol=1e-5)
    assert (scores(folder).argmax(1) == expected.argmax(1).numpy()).all()
    records = HELD_OUT[:200].to_dict("records")
    alone = [list(runtime.decide(record).probabilities.values()) for record in records]
    np.testing.assert_allclose(alone, expected[:200], atol=1e-5)
    assert roc_auc_score(HELD_OUT["label"] == "fraud", expected[:, 1]) > 0.78
    assert runtime.version == "v2"

    # The graph reads the experts' weights only through a Gather, so it computes only the chosen
    # experts.
    graph = onnx.load(folder / "model.onnx").graph
    assert {n.op_type for n in graph.node if {"down", "up"} & set(n.input)} == {"Gather"}
    assert sum(node.op_type == "MatMul" for node in graph.node) == 3 * iterations


def test_a_seed_is_reproducible_and_class_weights_shift_the_scores(tmp_path):
    fraud_scores = []
    for number, options in enumerate([{}, {}, {"seed": 1}, {"class_weights": "fraud=8"}]):
        train(
            table(600), label="label", out=tmp_path / str(number), **SMALL | {"epochs": 6} | options
        )
        fraud_scores.append(scores(tmp_path / str(number))[:, 1])
    assert (fraud_scores[0] == fraud_scores[1]).all()
    assert (fraud_scores[0] != fraud_scores[2]).any()
    assert fraud_scores[3].mean() > fraud_scores[0].mean() + 0.15


def test_it_stops_early_on_noise(tmp_path):
    noise = table(300).assign(label=np.random.default_rng(5).choice(["a", "b", "c"], 300))
    [curve] = train(noise, label="label", out=tmp_path / "b", **SMALL | {"epochs": 200})["curves"]
    assert len(curve["training"]) == curve["best"] + 8 < 60


@pytest.mark.parametrize("head", [None, "continuous"])
def test_a_score_and_a_continuous_action(tmp_path, head):
    random = np.random.default_rng(0)
    x, is_noisy = random.uniform(-2, 2, 3000), random.random(3000) < 0.5
    frame = pd.DataFrame({"x": x, "is_noisy": is_noisy})
    frame["limit"] = 1000 + 100 * x**2 + random.normal(0, np.where(is_noisy, 60, 15))
    train(frame, label="limit", out=(folder := tmp_path / "b"), head=head, **SMALL | {"epochs": 20})
    quiet, noisy = Runtime.load(folder).decide_many(
        [{"x": 1, "is_noisy": n} for n in (False, True)]
    )
    assert next(iter(quiet.scores.values())) == pytest.approx(1100, abs=15)
    if head:
        deviations = [decision.scores["variance"] ** 0.5 for decision in (quiet, noisy)]
        assert deviations == pytest.approx([15, 60], rel=0.25)
    frame.to_csv(tmp_path / "data.csv", index=False)
    assert (
        report("evaluate", folder, tmp_path / "data.csv", "--label", "limit")["mean_absolute_error"]
        < 40
    )


def pairs(frame):
    """Missing a fraud costs 6, and stopping an honest order 1."""
    is_fraud = frame["label"] == "fraud"
    preferences = frame.drop(columns="label").assign(
        better=frame["label"], worse=np.where(is_fraud, "fine", "fraud")
    )
    return preferences[is_fraud | (np.arange(len(frame)) % 6 == 0)]


def cost(folder):
    stops, is_fraud = scores(folder)[:, 1] > 0.5, HELD_OUT["label"] == "fraud"
    return np.mean(6 * (is_fraud & ~stops) + (stops & ~is_fraud))


def test_preferences_lower_the_cost_and_keep_what_was_learned(trained, tmp_path):
    start = shutil.copytree(trained[0], tmp_path / "start")
    (start / "rules.laya").write_text("rule mine { when: amount > 900 then: add flag large }")
    costly = table(3000, seed=2)
    costly.loc[costly["is_new"] & (np.arange(3000) % 3 == 0), "label"] = "fraud"
    score_shifts = []
    for anchor in (None, 30):
        out = tmp_path / str(anchor)
        train(preferences=pairs(costly), from_bundle=start, out=out, epochs=25, anchor=anchor)
        score_shifts.append(np.abs(scores(out) - scores(start)).mean())
        assert (out / "rules.laya").read_text().startswith("rule mine")
    assert score_shifts[1] < score_shifts[0] / 4
    tuned = scores(tmp_path / "None")[:, 1]
    assert (
        np.mean(tuned[HELD_OUT["is_new"]] > 0.5)
        > np.mean(scores(start)[HELD_OUT["is_new"], 1] > 0.5) + 0.3
    )
    assert roc_auc_score(HELD_OUT["label"] == "fraud", tuned) > 0.75


def test_training_on_preferences_alone(tmp_path):
    preferences = pairs(table(6000))
    preferences.assign(v=preferences["v"].map(lambda vector: json.dumps(vector.tolist()))).to_csv(
        tmp_path / "p.csv", index=False
    )
    flags = ["--preferences", tmp_path / "p.csv", "--out", tmp_path / "b", "--epochs", 10]
    assert report("train", *flags)["auc"] > 0.75
    assert cost(tmp_path / "b") < 0.7 * min(
        6 * np.mean(HELD_OUT["label"] == "fraud"), np.mean(HELD_OUT["label"] == "fine")
    )


def test_preferences_from_a_cost_matrix_on_bank_marketing(tmp_path):
    from benchmarks import training
    from tests import data

    frame = data.public("bank_marketing").drop(columns="duration")
    training_rows, held_out = frame[:12_000], frame[-8000:]
    train(training_rows, label="label", out=tmp_path / "a", epochs=8)
    preferences = training.judgements(training_rows, np.random.default_rng(0))
    train(preferences=preferences, from_bundle=tmp_path / "a", out=tmp_path / "b", epochs=15)
    assert training.cost(tmp_path / "b", held_out) < 0.9 * training.cost(tmp_path / "a", held_out)


GOOD = table(200)


@pytest.mark.parametrize(
    ("frame", "options", "words"),
    [
        (GOOD.assign(label="fine"), {}, "every label is 'fine'"),
        (GOOD, {"label": "lable"}, "no column 'lable'; did you mean 'label'"),
        (GOOD[:20], {}, "20 rows are too few"),
        (GOOD.assign(label=["odd", *GOOD["label"][1:]]), {}, "such as 'odd', have too few rows"),
        (
            GOOD.assign(amount=[*GOOD["amount"][:-1], "12 EUR"]),
            {},
            "record 200: amount is '12 EUR'",
        ),
        (GOOD.assign(amount=[np.inf, *GOOD["amount"][1:]]), {}, "record 1: amount is inf"),
        (
            GOOD.assign(amount=GOOD["amount"].astype(object).mask(GOOD["age"].isna(), "?")),
            {},
            "amount is '[?]'",
        ),
        (GOOD, {"epochs": 0}, "at least one"),
        (GOOD, {"report": "absent/page.html"}, "cannot write"),
        (GOOD[["label"]], {}, "no column is left"),
        (GOOD, {"drop": ["amont"]}, "did you mean 'amount'"),
        (GOOD, {"head": "score"}, "record 1: label is 'f.*'; expected a number"),
        (GOOD, {"router_top_k": 9}, "above num_experts"),
        (GOOD, {"class_weights": "frod=2"}, "class_weights has 'frod'"),
        (
            GOOD,
            {"preferences": GOOD.assign(better="fine", worse="hold")},
            "worse is 'hold', which is not",
        ),
        (GOOD, {"preferences": GOOD}, "the preferences: there is no column 'better'"),
        (GOOD, {"from_bundle": SAMPLES / "bundle-format-1"}, "only a bundle that `train` wrote"),
    ],
)
def test_bad_data_is_refused_before_training(tmp_path, monkeypatch, frame, options, words):
    monkeypatch.setattr(
        "laya_plugins.build.train.optimizer.fit", lambda *_: pytest.fail("training started")
    )
    with pytest.raises(LayaError, match=words):
        train(frame, **{"label": "label", "out": tmp_path / "b"} | options)
    assert not list(tmp_path.iterdir())


def test_ids_and_leaks_are_warned_about(tmp_path, caplog, logged):
    id_columns = {
        "order_id": [f"o{n}" for n in range(200)],
        "row": np.random.default_rng(0).permutation(200),
    }
    frame = GOOD.drop(columns="v").assign(**id_columns, charged_back=GOOD["label"].str.upper())
    frame.to_csv(tmp_path / "data.csv", index=False, sep=";", decimal=",")
    assert (
        run(
            "train",
            tmp_path / "data.csv",
            "--label",
            "label",
            "--out",
            tmp_path / "b",
            "--epochs",
            1,
        ).exit_code
        == 0
    )
    assert [warning.split("'")[1] for warning in logged()] == [
        *id_columns,
        "charged_back",
    ]
    assert "'charged_back' alone predicts the label almost perfectly" in caplog.text
    types = {
        feature["name"]: feature["type"]
        for feature in tomllib.loads((tmp_path / "b/laya.toml").read_text())["features"]
    }
    assert (types["order_id"], types["row"], types["amount"]) == ("id", "id", "number")


def test_a_quantity_with_a_unit_is_warned_about(tmp_path, caplog):
    frame = GOOD.assign(amount=GOOD["amount"].map("€{:.0f}".format))
    train(frame, label="label", out=tmp_path / "b", epochs=1)
    assert "'amount' is read as a category" in caplog.text


def test_continued_training_holds_out_the_same_rows_after_manifest_edits(trained, tmp_path):
    start = shutil.copytree(trained[0], tmp_path / "start")
    text = (start / "laya.toml").read_text().replace('"amount"\n', '"amount"\noptional = true\n')
    text += '[[features]]\nname = "vip"\ntype = "bool"\nmodel = false  # for rules\n'
    (start / "laya.toml").write_text(text)
    shuffled = table(3000).sample(frac=1, random_state=0)
    again = train(shuffled, label="label", from_bundle=start, out=tmp_path / "b", epochs=0, seed=3)
    assert again["auc"] == pytest.approx(trained[1]["auc"])
    assert "# for rules" in (tmp_path / "b/laya.toml").read_text()
    record = HELD_OUT.iloc[0].to_dict() | {"amount": None, "vip": True}
    assert Runtime.load(tmp_path / "b").decide(record).source == "model"


def test_the_gate_handles_a_review_class_and_a_confidence_column(tmp_path, caplog):
    frame = GOOD.assign(label=GOOD["label"].replace("fraud", "Review"))
    train(frame, label="label", out=tmp_path / "a", epochs=1)
    assert 'action = "Review"' in (tmp_path / "a/laya.toml").read_text()
    frame = frame.rename(columns={"age": "confidence"})
    assert train(frame, label="label", out=tmp_path / "b", epochs=1)["suggested_gate"] is None
    assert "no gate can read" in caplog.text


def test_a_trained_bundle_of_format_1(tmp_path):
    train(from_bundle=SAMPLES / "trained-format-1", out=tmp_path / "again")
    np.testing.assert_allclose(
        scores(tmp_path / "again"), scores(SAMPLES / "trained-format-1"), atol=1e-5
    )
