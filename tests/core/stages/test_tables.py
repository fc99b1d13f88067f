"""A pandas, Polars or Arrow table gives the decisions and the errors that its records give."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import Runtime
from shared_core.stages.parse import forms, plain, tables
from tests.bundles import feature, linear, rule_only, write
from tests.core.pipeline.test_executor import outcome

FEATURES = [
    feature("amount", min=0),
    feature("age", default=30),
    feature("country", "category", values=["DE", "FR"], optional=True),
    feature("tier", "category", values=[1, 2], default=1),
    rule_only("is_new", "bool", default=False),
    feature("user", "id"),
    feature("at", "time", optional=True),
    rule_only("note", "text", default=""),
]
RULES = """
rule a { when: user == "b" || note contains "x" then: force review }
rule b { when: is_new && country == "FR" if_missing: skip then: forbid allow }
"""
NOON = datetime.datetime(2026, 1, 1, 12)
COLUMNS = {  # each list is the values of one dtype
    "amount": [[0.5, 120.25], [1, 2**60 + 1], [1.5, None, -1.0, np.inf], ["7", "x"], [True]],
    "age": [[20, None], [20.5, np.nan], [None]],
    "country": [["DE", "FR", " fr ", "US", None], ["DE", ""], [1]],
    "tier": [[1, 2, 3], [1, None], ["1", "2.0"], [1.0, 2.5]],
    "is_new": [[True, False], [True, None], [0, 1], [2], ["yes", "no"]],
    "user": [["a", "b"], [1, 2], ["a", None, " "]],
    "at": [[NOON, None], [1.7e9], ["2026-01-01T12:00:00Z"]],
    "note": [["x y", "", None]],
    "unused": [["q"]],
}


def dictionary_encoded(columns):
    table = pa.table(columns)
    arrays = [c.dictionary_encode() if c.type == pa.string() else c for c in table.columns]
    half = pa.table(arrays, table.column_names)
    return pa.concat_tables([half[:1], half[1:]])


FORMS = {
    "pandas": pd.DataFrame,
    "pandas with nullable dtypes": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas with categories": lambda columns: pd.DataFrame(columns).astype("category"),
    "polars": pl.DataFrame,
    "polars with categories": lambda c: pl.DataFrame(c).cast({pl.String: pl.Categorical}),
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow chunks with dictionaries": dictionary_encoded,
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    onnx = linear(np.random.default_rng(0).normal(size=(6, 2)) / 50, [0, 0])
    parts = {"features": FEATURES, "rules": RULES, "cache": {"mode": "off"}}
    return Runtime.load(write(tmp_path_factory.mktemp("tables"), onnx=onnx, **parts))


@st.composite
def columns(draw):
    rows, is_usual = draw(st.integers(1, 6)), draw(st.booleans())
    names = draw(st.permutations(list(COLUMNS)))[: len(COLUMNS) if is_usual else 7]
    kinds = {n: draw(st.sampled_from(COLUMNS[n][: 2 if is_usual else None])) for n in names}
    return {n: [draw(st.sampled_from(kinds[n])) for _ in range(rows)] for n in names}


def records_of(table):
    """Each library's own view of its rows."""
    if isinstance(table, pd.DataFrame):
        return table.to_dict("records")
    return table.to_dicts() if isinstance(table, pl.DataFrame) else table.to_pylist()


@pytest.mark.parametrize("form", FORMS)
@given(columns(), st.booleans())
def test_a_table_reads_like_its_records(runtime, form, columns, encodes):
    table, pipeline = FORMS[form](columns), runtime._current()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "MIN_ROWS_TO_ENCODE", 0 if encodes else 99)
        for errors in ("raise", "keep"):
            expected = outcome(runtime.decide_many, records_of(table), errors)
            assert outcome(runtime.decide_many, table, errors) == expected
        parsed = [pipeline.parser.many(data) for data in (table, records_of(table))]
    for batch in (parsed, [batch.part(slice(1, None)) for batch in parsed]):
        assert plain.records(batch[0], pipeline.fields) == plain.records(batch[1], pipeline.fields)


@pytest.mark.parametrize("form", FORMS)
def test_a_clean_table_is_not_turned_into_records(runtime, monkeypatch, form):
    table = FORMS[form]({name: kinds[0][:1] * 300 for name, kinds in COLUMNS.items()})
    monkeypatch.delattr(forms, "_table_to_records")
    assert runtime.decide_many(table).actions == ["review"] * 300


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_numbers_are_read_from_the_tables_own_memory(library):
    table = library({"amount": np.arange(1000.0)})
    (numbers,) = tables.open_table(table).numbers([0]).values()
    assert np.shares_memory(numbers, table["amount"].to_numpy())


def test_an_arrow_stream_is_read_once(runtime):
    table = pa.table({"amount": ["x", "1"], "user": ["a", "b"]})
    assert runtime.decide_many(table.to_reader(), "keep").actions == [None, "review"]


def test_chunks_whose_dictionaries_arrow_cannot_merge(runtime):
    users = [pd.Categorical([f"{part}{n % 100}" for n in range(200)]) for part in "ab"]
    table = pa.concat_tables(pa.table({"amount": np.ones(200), "user": part}) for part in users)
    assert outcome(runtime.decide_many, table) == outcome(runtime.decide_many, table.to_pylist())
