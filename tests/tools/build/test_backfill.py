"""`backfill` gives past records the windows that a naive implementation and serving give them."""

import csv
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from random import Random

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import LayaError, Runtime, backfill
from laya_plugins.build.backfill import engine, sources
from tests import bundles, commands
from tests.core.stages.test_window_values import served_values, write
from tests.windows import AGGREGATES, FIELDS, histories, naive_values, window, windows

EVERY_AGGREGATE = [window(f"{a}_10s", a) for a in AGGREGATES]


def definitions(folder, tables):
    (folder / "windows.toml").write_text(tomli_w.dumps({"features": tables}))
    return folder / "windows.toml"


def payments(count, cards=3, start=1.7e9, per_second=2):
    random = Random(0)
    return [
        {
            "payment": f"p{n}",
            "card": f"c{random.randrange(cards)}",
            "shop": random.choice("abc"),
            "amount": random.choice([None, round(random.uniform(-9, 99), 2)]),
            "at": start + n // per_second,
        }
        for n in range(count)
    ]


def in_any_order(tables, records, **keys):
    """The naive values of records that arrive in order of time."""
    order = sorted(range(len(records)), key=lambda row: records[row]["at"])
    values = naive_values(tables, [records[row] for row in order], **keys)
    return [value for _, value in sorted(zip(order, values, strict=True), key=lambda pair: pair[0])]


def windows_in(frame, tables):
    return pa.table(frame).select([table["name"] for table in tables]).to_pylist()


def test_every_aggregate_is_that_of_a_naive_implementation(tmp_path, monkeypatch):
    @given(windows(), histories() | histories(start=-20), st.sampled_from([1, 7, 4096]))
    def check(tables, records, rows_at_once):
        monkeypatch.setattr(engine, "COUNTED_AT_ONCE", rows_at_once)
        monkeypatch.setattr(sources, "CHUNK_ROWS", 40 * rows_at_once)
        history = pa.Table.from_pylist(records)
        filled = backfill(history, definitions(tmp_path, [FIELDS[3], *tables]))
        assert windows_in(filled, tables) == in_any_order(tables, records)

    check()


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_a_table_keeps_its_kind_its_order_and_its_columns(tmp_path, kind):
    records = payments(60)[::-1] + payments(9)
    typed = [
        r
        | {"at": pd.Timestamp(r["at"], unit="s", tz="Asia/Tokyo").to_pydatetime()}
        | {"card": 2**62 + int(r["card"][1:]), "payment": int(r["payment"][1:])}
        for r in records
    ]
    filled = backfill(history := kind(typed), definitions(tmp_path, EVERY_AGGREGATE))
    assert type(filled) is type(history)
    assert windows_in(filled, EVERY_AGGREGATE) == in_any_order(EVERY_AGGREGATE, records)
    assert pa.table(filled).select(list(typed[0])).to_pylist() == typed
    assert len(backfill(history[:0], tmp_path / "windows.toml")) == 0


def test_a_window_counts_the_actions_of_earlier_records(tmp_path):
    records = [r | {"action": "ab"[n % 3 > 0]} for n, r in enumerate(payments(60))]
    declines = window("declines", when="action == 'a'")
    filled = backfill(pd.DataFrame(records), definitions(tmp_path, [declines]))
    conditions = {declines["when"]: lambda record: record["action"] == "a"}
    expected = in_any_order([declines | {"current": False}], records, conditions=conditions)
    assert windows_in(filled, [declines]) == expected


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("parquet", "parquet"),
        ("parquet", "csv"),
        ("csv", "csv"),
        ("excel", "jsonl"),
        ("jsonl", "csv"),
    ],
)
def test_a_file_gets_the_same_values_as_a_frame(tmp_path, source, out):
    records = [r | {"note": "one, two"} for r in payments(3000, cards=40)][::-1]
    frame, file = pd.DataFrame(records), tmp_path / "history"
    spelled = frame.assign(at=pd.to_datetime(frame["at"], unit="s")).rename(columns=str.title)
    {
        "parquet": lambda: frame.to_parquet(file),
        "csv": lambda: frame.to_csv(file, index=False),
        "excel": lambda: spelled.to_csv(file, index=False, sep=";", decimal=",", encoding="utf-16"),
        "jsonl": lambda: commands.lines(file, records),
    }[source]()
    toml, target = definitions(tmp_path, EVERY_AGGREGATE), tmp_path / f"filled.{out}"
    result = commands.run("backfill", file, toml, "--out", target)
    assert result.exit_code == 0, result.exception
    read = {"parquet": pd.read_parquet, "csv": pd.read_csv}.get(out)
    filled = read(target) if read else pd.DataFrame(map(json.loads, target.open()))
    expected = backfill(frame, toml).drop(columns="at")
    pd.testing.assert_frame_equal(filled.rename(columns=str.lower)[expected.columns], expected)
    assert {path.name for path in tmp_path.iterdir()} == {file.name, toml.name, target.name}


def test_text_in_a_csv_file_stays_text(tmp_path, caplog):
    file = commands.lines(tmp_path / "history", [payments(1)[0] | {"note": "=1+1", "amount": -2}])
    toml = definitions(tmp_path, EVERY_AGGREGATE)
    commands.run("backfill", file, toml, "--out", tmp_path / "out.csv")
    [row] = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8-sig"))
    assert (row["note"], row["amount"]) == ("'=1+1", "-2")
    assert "leading apostrophe" in caplog.text


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        (window("n", by="crad"), {}, "reads 'crad', which the data lacks; did you mean 'card'"),
        (window("n", time=None), {}, "n needs a `window`"),
        (window("n", "avg"), {}, r"windows.toml: features\[0\]: unknown type 'avg'"),
        (window("n", when="amount >"), {}, "windows.toml: feature n"),
        (window("shop"), {}, "has a column 'shop' already"),
        (window("n"), {"at": None}, "row 5: field 'at' is missing"),
        (window("n"), {"payment": None}, "row 5: field 'payment' is missing"),
    ],
)
def test_bad_input_is_named(tmp_path, table, change, message):
    records = payments(5)
    records[-1] |= change
    with pytest.raises(LayaError, match=message):
        backfill(pd.DataFrame(records), definitions(tmp_path, [table]))


def test_two_replicas_on_redis_give_the_model_what_backfill_gives(tmp_path, redis):
    """Each card is on one replica at a time, and all cards change replica every 10,000 records."""
    tables = [
        window(f"{a}_{s}s", a, seconds=s, current=s < 99) for a in AGGREGATES for s in (60, 600)
    ][::2]
    tables += [
        window(
            "large_10m", "sum", seconds=600, current=False, when="amount > 50", if_missing="skip"
        )
    ]
    records = payments(100_000, cards=500, per_second=20)
    for row in range(50, len(records), 100):
        records[row] = records[row - 5]
    folder, served = write(tmp_path / "bundle", tables), {}
    settings = redis.settings | {"max_skew_seconds": 1e10, "share_cache": False}

    def serve(runtime, rows):
        values = served_values(runtime, [records[row] for row in rows])
        served.update(zip(rows, values, strict=True))

    with (
        Runtime.load(folder, **settings) as first,
        Runtime.load(folder, **settings) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        for turn, rows in enumerate(np.arange(len(records)).reshape(10, -1).tolist()):
            halves = [
                [r for r in rows if (int(records[r]["card"][1:]) + turn) % 2 == n] for n in (0, 1)
            ]
            list(pool.map(serve, (first, second), halves))
    filled = backfill(pd.DataFrame(records), folder)
    assert [served[row] for row in range(len(records))] == windows_in(filled, tables)


@pytest.mark.parametrize("store", ["redis", "snapshot"])
def test_a_filled_store_continues_the_history(tmp_path, request, monkeypatch, store):
    declines = window("declines", seconds=3600, when="action == 'block'", current=False)
    tables = [declines, *(window(f"{a}_1h", a, seconds=3600) for a in AGGREGATES)]
    now, folder = time.time() // 1, write(tmp_path / "bundle", tables)
    past = [
        r | {"at": now - 7000 + 100 * n, "action": ["allow", "block"][n % 2]}
        for n, r in enumerate(payments(60))
    ]
    settings = (
        request.getfixturevalue("redis").settings
        if store == "redis"
        else {"snapshot_dir": tmp_path}
    )
    for name, value in settings.items():
        monkeypatch.setenv(f"LAYA_PLUGINS_{name.upper()}", str(value))
    file = commands.lines(tmp_path / "history", past[::-1])
    for _ in range(2):
        result = commands.run("backfill", file, folder, "--fill")
        assert result.exit_code == 0, result.exception
    new = {"payment": "new", "card": "c1", "shop": "a", "amount": 5, "at": now}
    conditions = {None: bool, declines["when"]: lambda record: record["action"] == "block"}
    with Runtime.load(folder) as runtime:
        assert served_values(runtime, [new]) == naive_values(tables, [*past, new], conditions)[-1:]
        assert not runtime.decide(new).flags


def test_a_file_that_is_newest_first_is_counted_in_order_of_time(tmp_path):
    rules = "rule fast { when: n > 2  if_missing: skip  then: force block }"
    features = [*FIELDS, window("n", model=False)]
    folder = bundles.write(tmp_path / "bundle", features=features, rules=rules)
    records = [r | {"amount": 1} for r in payments(4, cards=1, per_second=1)][::-1]
    labelled = [
        r | {"label": a} for r, a in zip(records, ["block"] * 2 + ["allow"] * 2, strict=True)
    ]
    file = commands.lines(tmp_path / "history", labelled)
    decided = map(json.loads, commands.run("decide", folder, file).stdout.splitlines())
    assert [d["action"] for d in decided] == [r["label"] for r in labelled]
    assert commands.report("evaluate", folder, file, "--label", "label")["accuracy"] == 1


def test_dotted_columns_and_keys_that_a_condition_reads(tmp_path):
    history = pd.DataFrame({"txn.id": range(4), "txn.at": 1.7e9, "card": [2**62, 2**62 + 1] * 2})
    keys = {"id": "txn.id", "time": "txn.at", "when": "card != 0", "if_missing": "skip"}
    filled = backfill(
        history.assign(other=np.float16(1)), definitions(tmp_path, [window("n") | keys])
    )
    assert filled["n"].tolist() == [1, 1, 2, 2]


def test_retries_that_differ_in_another_column_are_reported(tmp_path, caplog):
    records = payments(9, cards=1)
    backfill(pd.DataFrame([*records, records[-1]]), toml := definitions(tmp_path, [window("n")]))
    assert not caplog.text
    backfill(pd.DataFrame([*records, records[-1]]).assign(logged=range(10)), toml)
    assert "1 record(s) have the id, key and time" in caplog.text


def test_filling_and_deciding_leave_served_counts_right(tmp_path, monkeypatch):
    monkeypatch.setenv("LAYA_PLUGINS_SNAPSHOT_DIR", str(tmp_path))
    tables = [window("n", seconds=3600)]
    folder = write(tmp_path / "bundle", tables)
    records = [record | {"amount": 1} for record in payments(4, 1, time.time() // 1)]
    file = commands.lines(tmp_path / "history", records[:2])
    with Runtime.load(folder) as runtime:
        served_values(runtime, [record | {"shop": None} for record in records[:2]])
        assert "has these windows open" in str(
            commands.run("backfill", file, folder, "--fill").exception
        )
    assert commands.run("backfill", file, folder, "--fill").exit_code == 0
    future = commands.lines(tmp_path / "future", [records[2] | {"at": time.time() + 9000}])
    assert "line 1: its time is in the future" in str(
        commands.run("backfill", future, folder, "--fill").exception
    )
    assert commands.run("decide", folder, commands.lines(file, records[2:3])).exit_code == 0
    with Runtime.load(folder) as runtime:
        assert served_values(runtime, records[3:]) == [{"n": 3}]


def test_whole_numbers_are_written_as_they_were_read(tmp_path):
    (file := tmp_path / "history.csv").write_text("payment,card,at,label\np1,c,1700000000,0\n")
    toml = definitions(tmp_path, [window("recent")])
    assert commands.run("backfill", file, toml, "--out", tmp_path / "out.csv").exit_code == 0
    [row] = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["label"], float(row["recent"])) == ("0", 1)


def test_records_with_a_nested_id_are_not_taken_for_retries(tmp_path):
    """There are enough of them for hashes of only 32 bits to collide."""
    count, tables = (
        300_000,
        [window("all", seconds=10**6, id="p.id"), {"name": "p.id", "type": "id"}],
    )
    nested = pa.StructArray.from_arrays([pa.array([f"p{n}" for n in range(count)])], ["id"])
    history = pa.table({"p": nested, "card": ["c"] * count, "at": 1.7e9 + np.arange(count)})
    counts = backfill(history, definitions(tmp_path, tables))["all"].to_numpy()
    assert np.array_equal(counts, np.arange(count) + 1)


def test_records_that_differ_only_in_a_decimal_both_count(tmp_path):
    fees = pa.array([Decimal("0.00"), Decimal("-0.01")], pa.decimal128(38, 2))
    history = pa.table({"payment": ["p"] * 2, "card": ["c"] * 2, "at": [1.7e9] * 2, "fee": fees})
    assert backfill(history, definitions(tmp_path, [window("n")]))["n"].to_pylist() == [1, 2]
