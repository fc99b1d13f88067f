import json
import re

import numpy as np
import pytest

from laya_plugins.analysis import replay
from shared_core.bundle.manifest import CacheSection
from tests.tools.cli.test_commands import run

HOSTILE = "<script>$x$</script>"


@pytest.fixture
def log(tmp_path):
    amounts = [*np.random.default_rng(0).uniform(0, 200, 3000), *[7] * 1000, "oops"]
    (tmp_path / "log.csv").write_text("amount\n" + "\n".join(map(str, amounts)))
    return tmp_path / "log.csv"


def test_replay_reports_hit_rates_and_disagreement(bundle, log):
    summary = json.loads(
        run("replay", bundle(), log, "--json", "--max-disagreement", "0.01").stdout
    )
    exact, _, guarded = summary["settings"]
    assert (summary["records"], summary["skipped"]) == (4000, 1)
    assert (exact["hit_rate"], exact["disagreement"]) == (999 / 4000, 0)
    assert guarded["setting"] == "budget 1%"
    assert guarded["hit_rate"] > 0.6
    assert guarded["disagreement"] <= 0.01
    traffic = [(row["records"], row["hit_rate"]) for row in summary["by_traffic"][:2]]
    assert traffic == [(1000, 0.999), (3000, 0)]
    assert [row["action"] for row in summary["by_action"][:2]] == ["allow", "block"]


def test_the_html_report_is_self_contained_and_escapes_text(bundle, log, tmp_path):
    folder = bundle(version=HOSTILE, actions=None, model={"classes": [HOSTILE, "退款"]})
    result = run("replay", folder, log, "--report", tmp_path / "r.html", "--limit", "500")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "budget 0.1%" in result.stdout
    assert "the first 500 records" in result.stderr
    assert page.count("<svg") == 2
    assert "<script" not in page
    assert "<td>退款</td>" in page
    assert not re.search(r'(src|href)="[^#]', page)


@pytest.mark.parametrize(
    ("seconds", "changed", "advice"),
    [
        ((0.9, 0.5, 0.3), 0, "max_disagreement = 0.001: it saves 50%"),
        ((0.9, 0.5, 0.3), 2, "max_disagreement = 0.005: it saves 70%"),
        ((0.6, 0.58, 0.58), 0, 'mode = "exact": it saves 40%'),
        ((1.1, 1.5, 1.5), 0, 'mode = "off"'),
    ],
)
def test_the_recommendation_follows_time_saved_and_disagreement(seconds, changed, advice):
    runs = replay.plan_runs(CacheSection(), [0.001, 0.005], 0)
    for cache_run, spent in zip(runs, (1, seconds[0], 0.1, *seconds[1:]), strict=True):
        cache_run.seconds, cache_run.hits, cache_run.answers = (
            spent,
            [False] * 1000,
            [("allow", None)] * 1000,
        )
    runs[3].answers[:changed] = [("block", None)] * changed
    assert advice in replay.summary(runs, np.zeros(1000, bool), CacheSection())["recommendation"]
