"""`Runtime` beside hand-written glue: bank_marketing, 200 trees, 50 rules, cache off."""

import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.glue import Glue
from benchmarks.measure import arguments, batches, rate, report, take_turns
from laya_plugins import Runtime


def compare(folder: Path, records: list[dict], threads: int) -> None:
    glue, runtime = Glue(folder, threads), Runtime.load(folder, threads=threads)
    assert runtime.decide_many(records).actions == glue.decide_many(records)
    singles, many = records[:3000], batches(records[:10240], 256)
    rounds = {"glue": rate(glue.decide, singles), "decide": rate(runtime.decide, singles)}
    report(f"One dict, {threads} thread(s)", take_turns(rounds))
    rounds = {
        "glue": rate(glue.decide_many, many, 256),
        "decide_many, actions": rate(lambda b: runtime.decide_many(b).actions, many, 256),
        "decide_many, every Decision built": rate(
            lambda b: list(runtime.decide_many(b)), many, 256
        ),
    }
    report(f"256 dicts, {threads} thread(s)", take_turns(rounds))


def main(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        records = workload.build(workload.bank_marketing(data), Path(folder))
        for threads in (1, 2):
            compare(Path(folder), records, threads)


if __name__ == "__main__":
    main(arguments(__doc__).parse_args().data)
