"""Tests of the trace, from writing it in `Runtime` to reading it with `laya-plugins audit`."""

import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading

import numpy as np
import onnx
import pytest

from laya_plugins import BundleError, Overloaded, Runtime, Unavailable
from shared_core.audit import chain, writer
from tests.bundles import AMOUNT, constant, feature, fragile, linear, rule_only, rung, write
from tests.commands import report, run
from tests.core.monitor.test_metrics import values
from tests.core.serving.test_batcher import decide_concurrently, request
from tests.core.stages import test_windows as windows
from tests.core.stages.cache.test_similar import EAGER, XYZ
from tests.texts import KEYWORDS
from tests.waiting import until

KEY = "a key of enough length"
PARTS = {
    "features": [
        AMOUNT,
        feature("order", "id", optional=True),
        rule_only("country", "category", values=["CN", "DE"], default="DE"),
        rule_only("note", "text", optional=True),
        rule_only("at", "time", default="2026-01-01T00:00:00Z"),
        rule_only("v", "vector", size=2, optional=True),
    ],
    "rules": 'rule far { when: country == "CN" && amount > 50  then: forbid allow }',
    "gate": [{"when": "confidence < 0.6", "action": "review"}],
}


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace"


def files(trace):
    return sorted(trace.glob("trace-*"))


def entries(trace):
    lines = [json.loads(line) for file in files(trace) for line in file.read_bytes().splitlines()]
    return [entry for entry in lines if entry["type"] == "decision"]


def verify(*arguments):
    result = report("audit", "verify", *arguments)
    result["decided_again"] = {kind: n for kind, n in result["decided_again"].items() if n}
    return result


def forge(file, change):
    """Change each line's object and recompute the hashes, as anyone can if there is no key."""
    objects = [json.loads(chain.split(line)[0]) for line in file.read_bytes().splitlines(True)]
    documents = [json.dumps(change(line_object) or line_object).encode() for line_object in objects]
    file.write_bytes(chain.chain_lines(documents, b"", chain.hasher(None)))


def test_100_000_decisions_verify(bundle, trace):
    random = np.random.default_rng(0)
    amounts, countries = random.uniform(0, 200, 100_000), random.choice(["CN", "de", "??"], 100_000)
    records = [
        {"amount": a, "country": c}
        for a, c in zip(amounts.tolist(), countries.tolist(), strict=True)
    ]
    with Runtime.load(bundle(**PARTS), trace_dir=trace, trace_file_bytes=10_000_000) as runtime:
        answers = list(map(runtime.decide, records[:2000]))
        for start in range(2000, 100_000, 7000):
            answers += runtime.decide_many(records[start : start + 7000])
    result = verify(trace, "--sealed")
    assert (result["passed"], result["decided_again"]) == (True, {"same": 100_000})
    assert result["files"] > 3
    assert [(entry["id"], entry["action"]) for entry in entries(trace)] == [
        (a.id, a.action) for a in answers
    ]


def test_a_line_has_the_decision_and_its_inputs(bundle, trace):
    record = {"amount": 60, "order": 7, "country": "cn", "note": "退\n\ud800", "v": [1, None]}
    with Runtime.load(bundle(**PARTS), trace_dir=trace) as runtime:
        decision = runtime.decide(record | {"unknown": "x"})
        failed = runtime.decide_many([{"amount": 1}, {"amount": "x"}], "keep")
        failed.probabilities[:] = 0
        decide_concurrently(runtime, [request(0, 2), [{"amount": 1}, {}]])  # the second is refused
    first, _, invalid, *rest = entries(trace)
    assert json.loads(json.dumps(decision.to_dict())).items() <= first.items()
    assert first["ids"] == {"order": "7"}
    assert first["inputs"] == {
        "amount": 60,
        "country": "CN",
        "note": "退\n\ud800",
        "at": 1767225600,
        "v": [1, None],
    }
    assert (first["model"], len(first["model_digest"]), first["time"][-6:]) == (
        "payments",
        64,
        "+00:00",
    )
    assert (invalid["id"], invalid["error"][:29]) == (failed[1].id, "[InvalidInput] field 'amount'")
    assert len(rest) == 2
    assert verify(trace)["decided_again"] == {"same": 4, "invalid": 1}


@pytest.fixture
def trace_file(bundle, trace):
    with Runtime.load(bundle(**PARTS), trace_dir=trace) as runtime:
        runtime.decide_many([{"amount": 10 * n, "order": f"o{n}"} for n in range(20)])
    return files(trace)[0]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda lines: [*lines[:5], lines[5].replace(b"allow", b"block", 1), *lines[6:]], 6),
        (lambda lines: [*lines[:5], *lines[6:]], 6),
        (lambda lines: [*lines[:5], lines[6], lines[5], *lines[7:]], 6),
        (lambda lines: [*lines[:5], lines[4], *lines[5:]], 6),
        (lambda lines: [*lines[:5], b"\n", *lines[5:]], 6),
        (lambda lines: [*lines[:-2], lines[-1]], 21),
        (lambda lines: [*lines, lines[3]], 23),
        (lambda lines: [*lines, b"{"], 23),
        (lambda lines: lines[1:], 1),
        (lambda lines: [*lines[:-2], lines[-2].replace(b"block", b"allow").strip()], 21),
        (lambda lines: [line.replace(b"\n", b"\r") for line in lines], 1),
    ],
)
def test_an_edited_removed_or_reordered_line_is_found(trace_file, change, line):
    trace_file.write_bytes(b"".join(change(trace_file.read_bytes().splitlines(True))))
    result = verify(trace_file)
    assert not result["passed"]
    assert result["breaks"][0]["what"].startswith(f"{trace_file.name}:{line}:")


def test_a_file_that_is_cut_short_is_unsealed(trace_file):
    trace_file.write_bytes(trace_file.read_bytes()[:-200])
    result = verify(trace_file)
    assert (result["passed"], result["unsealed"], result["decisions"]) == (True, 1, 19)
    assert not verify(trace_file, "--sealed")["passed"]


def test_a_gzipped_file_verifies(trace_file, trace):
    trace_file.with_suffix(".jsonl.gz").write_bytes(gzip.compress(trace_file.read_bytes()))
    trace_file.unlink()
    assert verify(trace)["decided_again"] == {"same": 20}


@pytest.mark.parametrize(("removed_index", "passed"), [(0, True), (1, False), (2, False)])
def test_a_missing_file_is_found_unless_it_is_the_oldest(bundle, trace, removed_index, passed):
    with Runtime.load(bundle(), trace_dir=trace, trace_file_bytes=1000) as runtime:
        for _ in range(3):
            runtime.decide_many(np.ones((600, 1)))
    files(trace)[removed_index].unlink()
    result = verify(trace)
    assert (result["passed"], len(result["breaks"] + result["notes"])) == (passed, 1)


@pytest.mark.parametrize(
    "forgery",
    [
        {"action": "block"},
        {"rules": ["far"]},
        {"flags": ["x"]},
        {"version": "v0"},
        {"error": "[InvalidInput]"},
        {"action": "block", "redacted": ["amount"]},
        {"probabilities": {"allow": 0.9, "block": 0.1}},
    ],
)
def test_a_forged_entry_with_a_valid_chain_is_a_mismatch(trace_file, forgery):
    forge(trace_file, lambda entry: entry.get("ids") == {"order": "o1"} and entry | forgery)
    result = verify(trace_file)
    assert (result["breaks"], result["decided_again"]) == ([], {"same": 19, "mismatch": 1})
    assert (result["passed"], result["differences"][0]["place"]) == (False, f"{trace_file.name}:3")


def test_a_keyed_chain_cannot_be_forged(bundle, trace, monkeypatch):
    with Runtime.load(bundle(), trace_dir=trace, trace_key=KEY) as runtime:
        runtime.decide({"amount": 1})
        assert KEY not in repr(runtime._settings)
    assert "set LAYA_PLUGINS_TRACE_KEY" in str(run("audit", "verify", trace).exception)
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", KEY + "x")
    assert "the key is wrong" in verify(trace)["breaks"][0]["what"]
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", KEY)
    assert verify(trace)["passed"]
    for change in (lambda _: None, lambda line: "keyed" in line and line | {"keyed": False}):
        forge(files(trace)[0], change)
        assert not verify(trace)["passed"]


@pytest.mark.parametrize("key", [None, KEY])
@pytest.mark.parametrize(("rules", "kind"), [("", "same"), ('note == "x"', "redacted")])
def test_sensitive_values_never_reach_the_trace(bundle, trace, monkeypatch, key, rules, kind):
    monkeypatch.setenv("LAYA_PLUGINS_TRACE_KEY", key or "")
    features = [
        AMOUNT,
        feature("card", "id", sensitive=True),
        rule_only("note", "text", sensitive=True),
    ]
    rules = rules and f"rule r {{ when: {rules}  then: force block }}"
    with Runtime.load(bundle(features=features, rules=rules), trace_dir=trace) as runtime:
        record = {"amount": 1, "card": "secret-1", "note": "secret"}
        runtime.decide_many([record, record | {"note": ["secret"]}, "secret"], "keep")
    assert b"secret" not in files(trace)[0].read_bytes()
    assert (entries(trace)[0]["ids"]["card"] is None) == (key is None)
    assert verify(trace)["decided_again"] == {kind: 1, "invalid": 2}
    assert run("audit", "find", trace, "secret-1").exit_code == (key is None)


def test_a_similar_hit_names_its_entry(bundle, trace):
    graph = linear([[900, 0], [0, 0], [0, 0]], [0, 0])
    with Runtime.load(bundle(features=XYZ, onnx=graph, cache=EAGER), trace_dir=trace) as runtime:
        runtime.decide([0.1, 2, 3])
        runtime.decide_many([[5, -5, 0]] * 300 + [[-0.1, 2, 3]])
    first, *_, hit = entries(trace)
    assert (hit["source"], hit["similar_to"]) == ("similar", first["entry"])
    result = verify(trace)
    assert (result["passed"], result["decided_again"]) == (True, {"same": 301, "similar": 1})
    assert result["differences"][0]["what"] == "it was 'allow', and is 'block'"


def test_a_fallback_is_not_a_mismatch(bundle, trace):
    with Runtime.load(
        bundle(onnx=fragile(), fallback_actions=["review"]), trace_dir=trace, rungs=["cpu", "rules"]
    ) as runtime:
        rung(runtime).score = lambda *_: 1 / 0
        runtime.decide({"amount": 1})
    result = verify(trace)
    assert (result["passed"], result["decided_again"]) == (True, {"fallback": 1})


def test_each_bundle_is_archived_with_what_changed(bundle, trace):
    folder = bundle(rules="rule a { when: amount > 5  then: force block }")
    original = shutil.copytree(folder, trace.with_name("original"))
    with (
        Runtime.load(folder, trace_dir=trace) as runtime,
        Runtime.load(folder, trace_dir=trace) as second_runtime,
    ):
        old = runtime.decide({"amount": 6}), second_runtime.decide({"amount": 6})
        write(folder, rules="rule a { when: amount > 7  then: force block }")
        runtime.reload(folder)
        runtime.decide({"amount": 6})
    assert (len(files(trace)), verify(trace)["decided_again"]) == (1, {"same": 3})
    first, second = map(json.loads, (trace / "history.jsonl").read_text().splitlines())
    assert first["digest"] == second["previous"] == old[0].digest
    assert [(change["part"], change["new"]) for change in second["changes"]] == [
        ("rule a", "when: amount > 7  then: force block")
    ]
    (trace / "bundles" / old[0].digest / "model.onnx").write_bytes(constant(0.5, 0.5))
    result = verify(trace)
    assert (result["passed"], result["decided_again"]["no_bundle"]) == (False, 2)
    assert verify(trace, original)["passed"]
    with pytest.raises(BundleError, match="inside the bundle"):
        Runtime.load(folder, trace_dir=folder / "trace")


def test_find_prints_and_explains_a_decision(trace_file, trace):
    [line] = run("audit", "find", trace, "o12").stdout.splitlines()
    entry = json.loads(line)
    assert (entry["inputs"]["amount"], entry["place"]) == (120, f"{trace_file.name}:14")
    output = run("audit", "find", trace, entry["id"], "--explain").stdout
    assert output.startswith(line)
    assert "amount: 120 -> 108.1 gives review" in output
    assert "no decision" in str(run("audit", "find", trace, "allow").exception)


def test_find_merges_the_files_of_two_replicas_by_time(bundle, trace):
    folder = bundle(features=[{"name": "amount", "type": "number"}, {"name": "card", "type": "id"}])
    with Runtime.load(folder, trace_dir=trace) as a, Runtime.load(folder, trace_dir=trace) as b:
        for amount, replica in enumerate([a, b, a, b]):
            replica.decide({"amount": amount, "card": "c1"})
    lines = run("audit", "find", trace, "c1").stdout.splitlines()
    assert [json.loads(line)["inputs"]["amount"] for line in lines] == [0, 1, 2, 3]


DECIDE_UNTIL_KILLED = """
import sys
from laya_plugins import Runtime
runtime = Runtime.load(sys.argv[1], trace_dir=sys.argv[2])
for amount in range(10**7):
    runtime.decide({"amount": amount})
"""


def test_after_kill_9_the_trace_verifies_up_to_its_last_complete_line(bundle, trace):
    with subprocess.Popen([sys.executable, "-c", DECIDE_UNTIL_KILLED, bundle(), trace]) as process:
        try:
            until(lambda: files(trace) and files(trace)[0].stat().st_size > 1_000_000)
        finally:
            process.kill()
    result, whole = verify(trace), files(trace)[0].read_bytes().count(b'"hash"')
    assert (result["passed"], result["unsealed"]) == (True, 1)
    assert result["decided_again"] in ({"same": whole - 1}, {"same": whole - 2}), (
        "the last line may be incomplete"
    )


@pytest.fixture
def disk(monkeypatch):
    """Two events. Setting `full` makes writes fail half-way. Clearing `is_open` blocks them."""
    real, full, is_open = os.pwrite, threading.Event(), threading.Event()

    def pwrite(file, data, offset):
        is_open.wait()
        if full.is_set():
            real(file, data[: len(data) // 2], offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, data, offset)

    is_open.set()
    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(writer, "STALL_SECONDS", 0.05)
    return full, is_open


def try_decide(runtime, answered):
    try:
        answered.append(runtime.decide({"amount": 1}).id)
    except Unavailable:
        return False
    return True


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_full_disk_refuses_requests_and_loses_no_answer(bundle, trace, disk, caplog, has_begun):
    answered = []
    with Runtime.load(bundle(), trace_dir=trace) as runtime:
        until(lambda: not has_begun or (try_decide(runtime, answered) and files(trace)))
        disk[0].set()
        until(lambda: not try_decide(runtime, answered))
        assert isinstance(decide_concurrently(runtime, [request(0)])[0], Unavailable)
        disk[0].clear()
        until(lambda: try_decide(runtime, answered))
    assert "No space left" in caplog.text
    assert [entry["id"] for entry in entries(trace)] == answered
    assert verify(trace, "--sealed")["passed"]


def test_a_full_queue_rejects_requests(bundle, trace, disk):
    disk[1].clear()
    with Runtime.load(bundle(), trace_dir=trace, trace_queue_rows=10) as runtime:
        runtime.decide_many(np.ones((10, 1)))
        with pytest.raises(Overloaded, match="trace_queue_rows"):
            runtime.decide({"amount": 1})
        assert sum(values(runtime, "decisions_total").values()) == 10
        disk[1].set()
    assert len(entries(trace)) == 10


def test_drop_mode_counts_the_dropped_decisions(bundle, trace, disk, caplog):
    disk[0].set()
    with Runtime.load(
        bundle(), trace_dir=trace, trace_queue_rows=10, trace_when_full="drop"
    ) as runtime:
        for _ in range(5):
            runtime.decide_many(np.ones((5, 1)))
        assert values(runtime, "trace_dropped_total") == {"": 15}
        disk[0].clear()
    result = verify(trace)
    assert (result["decisions"], result["dropped"]) == (10, 15)
    assert "left out" in caplog.text


def test_a_write_that_fails_during_close_is_retried(bundle, trace, monkeypatch):
    real, has_begun = os.pwrite, threading.Event()

    def fail_once(*_):
        monkeypatch.setattr(os, "pwrite", real)
        has_begun.set()
        until(lambda: trace_writer._is_closing)
        raise OSError(errno.ENOSPC, "No space left on device")

    with Runtime.load(bundle(), trace_dir=trace) as runtime:
        [trace_writer] = [w for w in writer._writers.values() if w.folder == trace]
        monkeypatch.setattr(os, "pwrite", fail_once)
        runtime.decide({"amount": 1})
        until(has_begun.is_set)
    assert verify(trace, "--sealed")["decisions"] == 1


@pytest.mark.parametrize("keeps_deciding", [False, True])
def test_a_deleted_folder_is_written_afresh(bundle, trace, tmp_path, caplog, keeps_deciding):
    with Runtime.load(bundle(), trace_dir=trace) as runtime:
        answered = [decision.id for decision in runtime.decide_many(np.ones((350, 1)))]
        until(lambda: files(trace) and files(trace)[0].read_bytes().count(b"\n") == 351)
        shutil.rmtree(trace.rename(tmp_path / "deleted"))
        answered += [decision.id for decision in runtime.decide_many(np.ones((50, 1)))]
        if keeps_deciding:
            until(lambda: files(trace) and (trace / "bundles" / runtime.digest).exists())
            answered.append(runtime.decide([1]).id)
    assert [entry["id"] for entry in entries(trace)] == answered
    assert verify(trace, "--sealed")["decided_again"] == {"same": len(answered)}
    assert "was deleted while it was open" in caplog.text


def test_a_folder_that_cannot_be_restored_refuses_requests_and_loses_no_answer(
    bundle, trace, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    answered, folder = [], bundle()
    with Runtime.load(folder, trace_dir=trace) as runtime:
        until(lambda: try_decide(runtime, answered) and files(trace))
        trace.rename(tmp_path / "deleted")
        trace.write_text("a file where the folder was")
        shutil.rmtree(tmp_path / "deleted")
        until(lambda: not try_decide(runtime, answered))
    [rescued] = tmp_path.glob("laya-trace-*")
    assert f"the end of the trace is in {rescued}" in caplog.text
    assert [entry["id"] for entry in entries(rescued)] == answered
    assert verify(rescued, folder, "--sealed")["passed"]


def test_a_read_only_folder_fails_the_load(bundle, trace):
    Runtime.load(folder := bundle(), trace_dir=trace).close()  # the bundle is archived already
    trace.chmod(0o555)
    script = "import sys, laya_plugins as l; l.Runtime.load(sys.argv[1], trace_dir=sys.argv[2])"
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    command = [*unprivileged, sys.executable, "-c", script, folder, trace]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "setting trace_dir: cannot write to" in result.stderr.splitlines()[-1]


def test_a_call_that_races_close_is_told_so(bundle, trace):
    runtime = Runtime.load(bundle(), trace_dir=trace)
    pipeline = runtime._current()
    runtime.close()
    runtime._registry.current = pipeline  # as a caller that had already begun sees it
    with pytest.raises(Unavailable, match="closed"):
        runtime.decide({"amount": 1})


@pytest.mark.parametrize("is_secret", [False, True])
def test_verify_warns_if_it_could_decide_no_record_again(bundle, trace, is_secret):
    with Runtime.load(bundle(features=[AMOUNT | {"sensitive": is_secret}]), trace_dir=trace) as r:
        r.decide({"amount": 1})
    warning = "no record could be decided again (1 redacted)"
    assert (warning in run("audit", "verify", trace).stderr) == is_secret
    assert (warning in (verify(trace)["warning"] or "")) == is_secret


def test_an_invalid_record_is_found_by_its_id(bundle, trace):
    with Runtime.load(bundle(**PARTS), trace_dir=trace) as runtime:
        records = [{"amount": "12,5", "order": "o1"}, {"amount": 1, "order": 10**5000}]
        assert runtime.decide_many(records, "keep").actions == [None, None]
    assert "'12,5'" in json.loads(run("audit", "find", trace, "o1").stdout)["error"]
    assert verify(trace, "--sealed")["passed"]


def test_only_what_a_bundle_uses_is_archived(bundle, trace):
    folder = bundle(files={"train.csv": "secret", ".env": "secret"})
    model, options = onnx.load(folder / "model.onnx"), {"location": "weights", "size_threshold": 0}
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    (folder / ".#rules.laya").symlink_to("nowhere")
    with Runtime.load(folder, trace_dir=trace) as runtime:
        archived = {path.name for path in (trace / "bundles" / runtime.digest).iterdir()}
    assert archived == {"laya.toml", "model.onnx", "weights", ".provenance.json"}


def test_the_files_of_a_python_model_are_in_its_digest(bundle):
    folders = [bundle(**KEYWORDS | {"files": {"words.txt": text}}) for text in ("1", "1", "2")]
    digests = [Runtime.load(folder, model="tests.texts:Keywords").digest for folder in folders]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(("is_secret", "kind"), [(False, "same"), (True, "redacted")])
def test_windows_are_audited_by_their_recorded_totals(bundle, trace, is_secret, kind):
    parts = windows.PARTS | {
        "features": [AMOUNT | {"sensitive": is_secret}, *windows.PARTS["features"][1:]]
    }
    with Runtime.load(bundle(**parts), trace_dir=trace) as runtime:
        last = runtime.decide_many([windows.login(amount=77) for _ in range(5)])[-1]
    entry = entries(trace)[-1]
    assert (entry["counts"]["logins[60m]"], "spent[1d]" in entry["counts"]) == (5, not is_secret)
    assert entry["counted_at"] > 1.7e9
    assert verify(trace)["decided_again"] == {kind: 5}
    output = run("audit", "find", trace, last.id, "--explain").stdout
    assert is_secret or "logins[60m] > 3    (logins[60m] = 5)" in output
