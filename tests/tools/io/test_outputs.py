"""What `decide` writes, and when."""

import csv
import io
import json
import subprocess

import msgspec
import pandas as pd
import pyarrow.parquet
import pytest

from laya_plugins import Runtime
from tests.bundles import AMOUNT, rule_only
from tests.commands import lines, run
from tests.platforms.servers import PROGRAM

ORDERS = "id;Order No;amount\n007;=1+1;1,5\n008;b;250\n009;c;x\n"


def test_chosen_columns_are_carried_into_each_format(bundle, tmp_path):
    (file := tmp_path / "orders.csv").write_text(ORDERS)
    arguments = ["decide", bundle(), file, "--keep", "id", "--keep", "order_no", "--keep", "amount"]
    as_json = [json.loads(line) for line in run(*arguments).stdout.splitlines()]
    assert as_json[0]["record"] == {"id": "007", "order_no": "=1+1", "amount": 1.5}
    assert [decision["action"] for decision in as_json] == ["allow", "block", None]

    for name in ("out.csv", "out.parquet"):
        assert run(*arguments, "--out", tmp_path / name).exit_code == 1
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))))
    assert [(row["record.id"], row["order_no"], row["action"]) for row in rows[:2]] == [
        ("007", "'=1+1", "allow"),
        ("008", "b", "block"),
    ]
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert (table["line"], table["id"]) == ([2, 3, 4], ["007", "008", "009"])
    assert table["decision_action"] == ["allow", "block", None]
    assert table["decision_score_block"] == [
        *(d["probabilities"]["block"] for d in as_json[:2]),
        None,
    ]
    assert table["decision_error"][2] == as_json[2]["error"]


@pytest.mark.parametrize("text", ["amount,Country\n1,KP\n", '{"amount": 1, "Country": "KP"}'])
def test_keeping_a_column_does_not_hide_it_from_the_rules(bundle, tmp_path, text):
    rules = 'rule r { when: country == "KP" if_missing: skip then: force block }'
    folder = bundle(features=[AMOUNT, rule_only("country", "category", optional=True)], rules=rules)
    (file := tmp_path / "orders").write_text(text)
    decision = json.loads(run("decide", folder, file, "--keep", "Country").stdout)
    assert (decision["action"], decision["record"]) == ("block", {"Country": "KP"})


def test_parquet_keeps_a_parquet_columns_type(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("laya_plugins.io.outputs.ROW_GROUP_ROWS", 3000)
    times = pd.date_range("2026-01-01", periods=5000, freq="s", tz="UTC")
    frame = pd.DataFrame(
        {"order": pd.array([None] * 4999 + [2**60], "Int64"), "at": times, "amount": range(5000)}
    )
    frame.to_parquet(source := tmp_path / "in.parquet")
    result = run(
        "decide",
        bundle(),
        source,
        "--keep",
        "order",
        "--keep",
        "at",
        "--out",
        out := tmp_path / "out.parquet",
    )
    written, read = pyarrow.parquet.read_table(out), pyarrow.parquet.read_table(source)
    assert (
        result.exit_code,
        written.select(["order", "at"]).equals(read.select(["order", "at"])),
    ) == (0, True)
    assert written["decision_action"].to_pylist() == ["allow"] * 101 + ["block"] * 4899


def test_a_failure_leaves_an_earlier_output_alone(bundle, tmp_path):
    (file := tmp_path / "orders.csv").write_text(ORDERS)
    (out := tmp_path / "results" / "out.parquet").parent.mkdir()
    out.write_text("earlier")
    assert "no column 'nope'" in str(
        run("decide", bundle(), file, "--keep", "nope", "--out", out).exception
    )
    assert [path.read_text() for path in out.parent.iterdir()] == ["earlier"]
    assert "name one with --out" in run("decide", bundle(), file, "--format", "parquet").stderr
    assert "name a new file" in str(run("decide", bundle(), file, "--out", file).exception)


@pytest.mark.parametrize(("head", "line"), [("", '{"amount": %d}\n'), ("amount\r\n", "%d\r\n")])
def test_each_line_of_an_open_pipe_is_answered_before_the_next(bundle, head, line):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(["timeout", "300", PROGRAM, "decide", bundle(), "-"], **pipes) as process:
        process.stdin.write(head.encode())
        for amount, action in [(1, "allow"), (500, "block"), (2, "allow")]:
            process.stdin.write((line % amount).encode())
            assert json.loads(process.stdout.readline())["action"] == action
        process.stdin.close()
    assert process.returncode == 0


def test_a_closed_output_ends_a_pipe_quietly(bundle, tmp_path):
    records = lines(tmp_path / "records", [{"amount": 1}] * 20_000)
    command = f"cat {records} | {PROGRAM} decide {bundle()} - | head -1"
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (json.loads(result.stdout)["action"], result.stderr) == ("allow", "")


@pytest.mark.parametrize("kind", ["classes", "scores", "labels"])
def test_the_fast_json_of_a_batch_is_that_of_its_decisions(bundle, kind):
    rules = """
        rule high { when: amount > 150 then: force review }
        rule odd { when: note == "x" if_missing: skip then: add flag `100%b` }"""
    features = [AMOUNT, rule_only("note", "text", optional=True)]
    runtime = Runtime.load(
        bundle(features=features, rules=rules, model={"kind": kind}, version="5%d")
    )
    records = [{"amount": n / 3, "note": [None, "x", "y"][n % 3]} for n in range(600)]
    for _ in range(2):
        decisions = runtime.decide_many(records)
        assert [b"{" + members for members in decisions._json_members()] == list(
            map(msgspec.json.encode, decisions)
        )
