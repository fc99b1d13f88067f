"""`train --encoder`, on a small encoder that averages random word vectors."""

import json
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest

from laya_plugins import LayaError, Runtime, train
from tests import texts
from tests.bundles import graph
from tests.commands import report, run

UNKNOWN = "weather pizza football concert recipe holiday garden movie".split()  # noqa: SIM905
WORDS = ["[UNK]", *" ".join([*texts.TOPICS.values(), texts.FILLERS]).split(), *UNKNOWN]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("encoder"), json.loads(texts.TOKENIZER)
    tokenizer["model"]["vocab"] = {word: index for index, word in enumerate(WORDS)}
    table = ", ".join(map(str, np.random.default_rng(0).normal(size=len(WORDS) * 64).round(3)))
    inputs = "int64[N, T] input_ids, int64[N, T] attention_mask"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "model.onnx").write_bytes(
        graph(
            f"g ({inputs}) => (float[N, T, 64] h) <float[{len(WORDS)}, 64] table = {{{table}}}>"
            "{ h = Gather(table, input_ids) }"
        )
    )
    return folder


def tickets(count, seed=0):
    bodies, teams = texts.tickets(count, seed=seed)
    return pd.DataFrame({"body": bodies, "team": teams})


def unknown(count, seed=0):
    random = np.random.default_rng(seed)
    return [" ".join([*random.choice(UNKNOWN, 4), "please"]) for _ in range(count)]


def decide(bundle, bodies):
    return Runtime.load(bundle).decide_many([{"body": body} for body in bodies])


def test_one_command_makes_a_calibrated_router_that_sets_unknown_requests_aside(encoder, tmp_path):
    files = {name: tmp_path / f"{name}.csv" for name in ("train", "test", "unknown")}
    tickets(1500).to_csv(files["train"], index=False)
    (test := tickets(1500, seed=1)).to_csv(files["test"], index=False)
    pd.DataFrame({"body": unknown(100)}).to_csv(files["unknown"], index=False)
    options = "--label", "team", "--encoder", encoder, "--out", (out := tmp_path / "router")
    summary = report("train", files["train"], *options, "--report", tmp_path / "r.html")
    decisions = decide(out, test["body"])
    best = np.array(list(texts.TOPICS))[decisions.probabilities.argmax(axis=1)]
    assert (accuracy := np.mean(best == test["team"])) > 0.85
    assert summary["accuracy"] == pytest.approx(accuracy, abs=0.03)
    assert np.mean([d.confidence for d in decisions]) == pytest.approx(accuracy, abs=0.03)
    assert decisions.actions.count("review") / 1500 == pytest.approx(0.05, abs=0.02)

    set_aside = decide(out, unknown(100)).actions.count("review") / 100
    arguments = (
        "evaluate",
        out,
        files["test"],
        "--label",
        "team",
        "--out-of-scope",
        files["unknown"],
    )
    scope = report(*arguments)["out_of_scope"]
    assert scope["set_aside"] == pytest.approx(set_aside)
    assert min(set_aside, scope["set_aside_by_suggested_gate"]) > 0.75
    printed = run(*arguments).stdout
    assert ("out of scope set aside" in printed, "catch rate" in printed) == (True, False)
    actions = pd.Series(decisions.actions)
    for row in report(*arguments)["classes"]:
        is_true, is_given = test["team"] == row["class"], actions == row["class"]
        assert (row["precision"], row["recall"]) == pytest.approx(
            (is_true[is_given].mean(), is_given[is_true].mean())
        )


def test_out_of_scope_examples_go_to_review_even_if_they_look_familiar(encoder, tmp_path):
    frame = tickets(1200)
    known, excluded = (
        frame[frame["team"] != "login"],
        frame[frame["team"] == "login"]["body"].tolist(),
    )
    options = {"label": "team", "encoder": encoder}
    train(known, out=tmp_path / "plain", **options)
    summary = train(known, out=tmp_path / "told", out_of_scope=excluded, **options)
    fresh = texts.tickets(300, ["login"], seed=1)[0]
    plain, told = (decide(tmp_path / name, fresh).actions for name in ("plain", "told"))
    assert plain.count("review") < told.count("review") > 285
    assert "out_of_scope" not in told
    assert summary["out_of_scope_set_aside"] >= 0.95

    known.to_csv(file := tmp_path / "known.csv", index=False)
    gate = report("evaluate", tmp_path / "told", file, "--label", "team")["suggested_gate"]
    manifest = tmp_path / "told/laya.toml"
    manifest.write_text(manifest.read_text().replace(summary["suggested_gate"], gate["when"]))
    assert "out_of_scope" not in decide(tmp_path / "told", fresh).actions
    with pytest.raises(LayaError, match="train without --from"):
        train(
            known,
            out=tmp_path / "next",
            from_bundle=tmp_path / "plain",
            out_of_scope=excluded,
            **options,
        )


def test_a_target_error_is_kept_on_new_records(encoder, tmp_path):
    train(tickets(3000), label="team", encoder=encoder, target_error=0.01, out=tmp_path / "m")
    test = tickets(3000, seed=1)
    actions = np.array(decide(tmp_path / "m", test["body"]).actions)
    assert 0.5 < np.mean(is_routed := actions != "review") < 0.95
    assert np.mean(actions[is_routed] != test["team"][is_routed]) < 0.02


def test_a_subject_and_other_columns_are_read_from_a_file_without_torch(encoder, tmp_path):
    frame, random = tickets(800), np.random.default_rng(0)
    frame["subject"] = random.choice(["hello", "help me", "NA", None], 800)
    frame["tier"] = random.choice(["gold", "free", None], 800)
    frame["amount"] = np.where(random.random(800) < 0.1, np.nan, random.gamma(2, 50, 800))
    frame["is_new"] = random.choice([True, False, None], 800)
    frame["team"] = np.where(frame["tier"] == "gold", "vip", frame["team"])
    frame.to_csv(file := tmp_path / "tickets.csv", index_label="ticket_id")
    words = ["train", file, "--label", "team", "--encoder", encoder, "--text", "subject+body"]
    script = "import sys, laya_plugins.cli as cli; cli.app(standalone_mode=False)"
    script += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *words, "--out", tmp_path / "m"], check=True)
    features = tomllib.loads((tmp_path / "m/laya.toml").read_text())["features"]
    assert features[0]["join"] == ["body"]
    actions = np.array(Runtime.load(tmp_path / "m").decide_many(frame).actions)
    assert np.mean(actions[frame["tier"] == "gold"] == "vip") > 0.9
    assert np.mean(actions == frame["team"]) > 0.85


def test_two_classes_and_the_next_version_with_a_new_student(encoder, tmp_path):
    frame = tickets(600).assign(team=lambda f: f["team"] == "login")
    options = {"label": "team", "encoder": encoder, "out": tmp_path / "m"}
    train(frame, teach=frame, **options)
    (tmp_path / "m/rules.laya").write_text('rule x { when: body == "x" then: force review }')
    assert Runtime.load(tmp_path / "m").stats()["cache"]["examples"] == 600
    train(frame[:300], from_bundle=tmp_path / "m", overwrite=True, **options)
    runtime = Runtime.load(tmp_path / "m")
    decision = runtime.decide({"body": "x"})
    assert (decision.version, decision.rules, runtime.stats()["cache"]["examples"]) == (
        "v2",
        ("x",),
        0,
    )
    assert not (tmp_path / "m/student.npz").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "subjct+body"}, "no column 'subjct'"),
        ({"epochs": 3}, "--epochs does not apply with an encoder"),
        ({"target_error": 0.1, "review_share": 0.1}, "not both"),
        ({"out_of_scope": ["one", "two"]}, "too few rows"),
        ({"out_of_scope": [{"a": "b", "c": "d"}] * 9}, "has no column 'body'"),
    ],
)
def test_a_mistake_gets_one_message_and_no_bundle(encoder, tmp_path, options, message):
    with pytest.raises(LayaError, match=message):
        train(tickets(300), label="team", encoder=encoder, out=tmp_path / "m", **options)
    assert not (tmp_path / "m").exists()
