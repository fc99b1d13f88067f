import os
from pathlib import Path

import pytest

from laya_plugins.demo.bundle import train_model, write_bundle


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the platform tests on one xdist worker, so that only one server runs at a time."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.platform)
            item.add_marker(pytest.mark.xdist_group("platforms"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Attach the end of the server's log to a failure, before shutdown deletes the log."""
    report = yield
    log = getattr(item.funcargs.get("server"), "log", None)
    if report.failed and log and not log.file.closed:
        output = log.path.read_text(errors="replace")
        report.sections.append(("The server's log", output[-3000:]))
    return report


@pytest.fixture(scope="session")
def phishing(tmp_path_factory):
    """The demo's bundle, and its held-out records."""
    folder = tmp_path_factory.mktemp("examples") / "phishing"
    write_bundle(trained := train_model(), folder)
    return folder, [record for record, _ in trained.held_out]


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A bundle of 200 trees and 50 rules, with 2,000 real records.

    They are from bank_marketing if DATA_SETS names a folder that has it, and else from Shuttle.
    """
    import pandas as pd
    from river.datasets import Shuttle

    from benchmarks import workload

    if data := os.environ.get("DATA_SETS"):
        frame = workload.bank_marketing(Path(data))
    else:
        frame = pd.DataFrame([record | {"label": label} for record, label in Shuttle().take(9000)])
    folder = tmp_path_factory.mktemp("table")
    records = workload.build(frame, folder, cache="exact")
    return folder, records[:: len(records) // 2000][:2000]
