import gzip
import io
import json

import pandas as pd
import pytest

from laya_plugins.errors import UsageError
from laya_plugins.io import documents
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.reader import read_rows

TYPES = {"net_amount": "number", "city": "category"}
RECORDS = [{"net_amount": 1234.5, "city": "Köln"}, {"net_amount": None, "city": "a,b"}]
CSV = 'net_amount,city\n1234.5,Köln\n,"a,b"\n'
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        options = {"types": TYPES, "required": frozenset(TYPES)} | options
        return list(read_rows(tmp_path / "file", ReadOptions(**options)))

    return read


def parquet():
    pd.DataFrame(RECORDS).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("types", [TYPES, {}], ids=["for_a_bundle", "for_pack"])
@pytest.mark.parametrize(
    "content",
    [
        CSV,
        *(CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        gzip.compress(CSV.encode(), mtime=0),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "Orders, March\n\n".replace(",", "") + CSV + ",\n\n",
        "net_amount\tcity\n1234.5\tKöln\nNA\ta,b",
        "sep=;\nnet_amount;city;\n1.234,5;Köln;\n;a,b;\n",
        'net_amount, city\n"1,234.50", Köln\nN/A, "a,b"',
        LINES,
        json.dumps(RECORDS),
        json.dumps({"records": RECORDS}, indent=2).encode("utf-16"),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
        parquet(),
    ],
    ids=lambda _: "",
)
def test_every_format_gives_the_same_records(read, content, types):
    assert [row.record for row in read(content, types=types)] == RECORDS


def test_headers_match_despite_case_and_spaces(read):
    for content in (
        CSV.replace("net_amount,city", " Net Amount ,CITY"),
        LINES.replace("city", "City"),
    ):
        assert [{name: row.record[name] for name in TYPES} for row in read(content)] == RECORDS


def test_chinese_as_excel_saves_it(read):
    assert read("net_amount,city\n1,北京市\n".encode("gbk"))[0].record["city"] == "北京市"


def test_an_ambiguity_error_names_the_flag_that_resolves_it(read):
    russian = "net_amount,city\n1,Москва\n".encode("cp1251")
    with pytest.raises(UsageError, match="--encoding"):
        read(russian)
    assert read(russian, encoding="cp1251")[0].record["city"] == "Москва"
    ambiguous = "net_amount;city\n1.234;x\n"
    assert "--decimal" in read(ambiguous)[0].problem
    assert [read(ambiguous, decimal=mark)[0].record["net_amount"] for mark in ".,"] == [1.234, 1234]


def test_a_spreadsheets_day_number_is_not_taken_for_seconds(read):
    rows = read("at\n46085\n1772366400\n", types={"at": "time"}, required=frozenset())
    assert [bool(row.problem) for row in rows] == [True, False]


def test_a_bad_row_is_named_by_its_line(read):
    rows = read('net_amount,city\n1.5,"two\nlines"\n2,x,extra\n"1,5",x\n2.5,x\n')
    assert [(row.line, bool(row.problem)) for row in rows] == [
        (2, False),
        (4, True),
        (5, True),
        (6, False),
    ]
    assert [(row.line, bool(row.problem)) for row in read('{"broken\n\n' + LINES)] == [
        (1, True),
        (3, False),
        (4, False),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("net_amout,city\n1,x", "no column 'net_amount'; did you mean 'net_amout'"),
        ("net_amount,city,City\n1,x,y", "two columns"),
        ("", "is empty"),
        (b"PK\x03\x04", "save the sheet as CSV"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "cannot be read"),
        ('[{"city": "x"},\n{"city": }]', "line 2: not valid JSON"),
    ],
)
def test_a_file_that_cannot_be_read(read, content, words):
    with pytest.raises(UsageError, match=words):
        read(content)


def test_a_long_json_list_is_read_in_chunks(read, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARS", 7)
    rows = read(json.dumps(RECORDS * 20, indent=1))
    assert [(row.line, row.record) for row in rows] == list(
        zip(range(2, 162, 4), RECORDS * 20, strict=True)
    )
