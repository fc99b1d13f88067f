"""Every aggregate in both stores, against a naive implementation."""

import itertools
import json
import shutil
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laya_plugins import Runtime
from shared_core.pipeline.executor import run_stages
from tests import bundles
from tests.windows import AGGREGATES, FIELDS, histories, naive_values, window, windows

_names = (f"bundle{number}" for number in itertools.count())


@pytest.fixture(params=["memory", "redis"])
def settings(request):
    store = request.getfixturevalue("redis").settings if request.param == "redis" else {}
    return store | {"max_skew_seconds": 1e10, "share_cache": False, "rungs": ["cpu"]}


def write(folder, tables, name=None, **parts):
    model = bundles.by_amount(1 + len(tables))
    features = [*FIELDS, *tables]
    return bundles.write(folder, name=name or next(_names), features=features, onnx=model, **parts)


def served_values(runtime, records, batch_rows=64):
    """Decide records, and return the windows that each one got."""
    pipeline, values = runtime._current(), []
    for start in range(0, len(records), batch_rows):
        run_stages(pipeline, batch := pipeline.parser.many(records[start : start + batch_rows]))
        values += [pipeline.reporter.counts(batch, row) for row in range(len(batch))]
    return values


def test_every_aggregate_is_that_of_a_naive_implementation(tmp_path, settings):
    @given(windows(), histories() | histories(start=-20), st.sampled_from([1, 7, 200]))
    def check(tables, records, batch_rows):
        with Runtime.load(write(tmp_path, tables), **settings) as runtime:
            expected = naive_values(tables, records)
            assert served_values(runtime, records[:-1], batch_rows) == expected[:-1]
            dry_run = runtime._current().dry_run()
            run_stages(dry_run, batch := dry_run.parser.many(records[-1:] * 2))
            assert [dry_run.reporter.counts(batch, row) for row in (0, 1)] == expected[-1:] * 2
            assert served_values(runtime, records) == expected, "as retries"

    check()


def test_a_busy_key_stays_exact_while_its_events_expire(tmp_path, settings):
    """With amounts that rise, repeat, and swamp each other. The clock follows the records."""
    tables = [window(f"{a}{s}", a, seconds=s, current=s > 9) for a in AGGREGATES for s in (4, 40)]
    random, records = Random(0), []
    for n in range(1500):
        amount = random.choice([1e300, -1e18]) if n % 400 == 9 else random.choice([0.1, 7, n, None])
        at = 1.7e9 + n / 4 + 100 * (n // 1000) - random.choice([0, 0, 0, 5])
        shop = str(random.randrange(30))
        records += [{"payment": n, "card": n % 9 // 8, "shop": shop, "amount": amount, "at": at}]
        records += [random.choice(records[-9:])] * (n % 50 == 0)
    with Runtime.load(write(tmp_path, tables), **settings | {"max_skew_seconds": 10}) as runtime:
        pipeline, values = runtime._current(), []
        for start in range(0, len(records), 8):
            now = max(record["at"] for record in records[start : start + 8])
            pipeline.windows.clock = pipeline.parser._clock = lambda now=now: now
            pipeline.parser._max_skew = 200
            values += served_values(runtime, records[start : start + 8])
        assert runtime._registry._loader._memory_store.events < 300
    found, expected = (
        [list(row.values()) for row in v] for v in (values, naive_values(tables, records))
    )
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), 1e-15)


def test_sums_at_the_limit_of_a_float_neither_overflow_nor_stick(tmp_path, settings):
    amounts = [1.7e308, 1.7e308, -1.7e308, 5, 6]
    times = [0, 1, 2, 30, 31]
    records = [
        {"payment": t, "card": 1, "amount": a, "at": t} for a, t in zip(amounts, times, strict=True)
    ]
    with Runtime.load(
        write(tmp_path, [window("s", "sum"), window("m", "mean")]), **settings
    ) as runtime:
        values = served_values(runtime, records)
    assert [row["s"] for row in values] == [1.7e308, np.finfo(float).max, 1.7e308, 5, 11]
    assert values[1]["m"] == 1.7e308


def test_a_reload_shares_what_it_defines_alike(tmp_path, settings):
    """A new length or aggregate sees the stored amounts. A new condition starts from then on."""

    @given(histories())
    def check(records):
        name, half = next(_names), len(records) // 2
        old = [window("total", "sum"), window("shops", "distinct")]
        new = [
            window("top", "max", seconds=3),
            window("mean", "mean"),
            window("recent", "distinct", seconds=3),
        ]
        with Runtime.load(write(tmp_path / "old", old, name), **settings) as runtime:
            served_values(runtime, records[:half])
            fresh = [r for r in records[half:] if r not in records[:half]]
            for tables, part in ((new, fresh[:5]), (old, fresh[5:])):
                runtime.reload(write(tmp_path / "next", tables, name))
                part = [record for record in part if tables is new or record not in fresh[:5]]
                history = records[:half] + (fresh[:5] if tables is old else []) + part
                expected = naive_values(tables, history)[len(history) - len(part) :]
                assert served_values(runtime, part) == expected

    check()


STORED = [window(f"{a}_long", a, seconds=999_999_999) for a in AGGREGATES]
STORED_RECORDS = [
    {"payment": f"p{n}", "card": "x", "shop": "ab"[n % 2], "amount": n + 0.1, "at": 1.7e9 + n}
    for n in range(6)
]
"""The samples hold the first five."""


def test_stored_windows_are_continued(tmp_path, settings, request):
    """Format 2 in Redis, and format 1 of the snapshot. This also pins how records are hashed."""
    if "redis_url" in settings:
        client = request.getfixturevalue("redis").client
        sample = json.loads((bundles.SAMPLES / "redis-windows-format-2.json").read_text())
        for key, stored in sample.items():
            if key.endswith(":state"):
                client.hset(key, mapping=dict(map(bytes.fromhex, pair) for pair in stored))
            else:
                client.zadd(key, dict.fromkeys(map(bytes.fromhex, stored), 0))
    else:
        shutil.copy(bundles.SAMPLES / "windows-format-1.npz", tmp_path / "stored.windows.npz")
    folder = write(tmp_path / "bundle", STORED, "stored")
    with Runtime.load(folder, **settings, snapshot_dir=tmp_path) as runtime:
        assert (
            served_values(runtime, STORED_RECORDS[3:]) == naive_values(STORED, STORED_RECORDS)[3:]
        )
