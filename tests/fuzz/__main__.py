"""Fuzz one parser with Atheris: `python -m tests.fuzz TARGET [--seconds N]`.

The run goes on after an unexpected exception, and saves the shortest input for each place that
raised one, printing FINDING and the path. A hang or runaway memory ends it.
"""

import argparse
import logging
import os
import random
import re
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

ROOT = Path(__file__).parents[2]
TOKEN = re.compile(rb'"[^"\n]*"|[\w.+-]+|\s+|.', re.DOTALL)
LIMITS = ["-max_len=8192", "-timeout=10", "-rss_limit_mb=3000"]


def kernel_modules():
    """Numba compiles bytecode, so it cannot compile a module that has been instrumented."""
    return [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in (ROOT / "shared_core").rglob("*.py")
        if re.search(rb"numba|native\.(jit|vectors|intrinsics)", path.read_bytes())
    ]


def mutator(target):
    """Mutate tokens and lines as well as bytes, since few changes of a byte still parse."""
    lines = [line for seed in target.seeds for line in seed.splitlines(keepends=True)]
    words = sorted({word for seed in target.seeds for word in TOKEN.findall(seed)})

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        kind = rng.choice(["bytes", "bytes", "token", "token", "value", "value", "line", "repeat"])
        if rng.random() < 0.95:  # long inputs are slow to run
            max_size = min(max_size, 1000)
        if kind == "bytes" or not data:
            return atheris.Mutate(data[:max_size], max_size)
        parts = data.splitlines(keepends=True) if kind == "line" else TOKEN.findall(data)
        at = rng.randrange(len(parts))
        if kind == "line":
            parts[at : at + rng.randrange(2)] = rng.sample(lines, rng.randrange(2))
        elif kind == "token":
            parts[at : at + rng.randrange(3)] = [rng.choice(rng.choice([words, target.tokens]))]
        elif kind == "value":
            values = [i for i, part in enumerate(parts) if re.match(rb'["\d-]|true|false', part)]
            parts[rng.choice(values or [at])] = rng.choice(target.tokens)
        else:
            end = at + rng.randint(1, 4)
            parts[at:end] *= rng.choice([2, 2, 2, 3, 3, 9, 70, 1100])
        return b"".join(parts)[:max_size]

    return mutate


def confine(folder):
    """Make it a finding to use the network, or to write outside `folder`."""

    def check(event, args):
        if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
            raise AssertionError(f"{event} was called")
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and not isinstance(args[0], int):
            path = Path(os.fsdecode(args[0])).resolve()
            assert path.is_relative_to(folder) or "__pycache__" in path.parts, f"wrote {path}"

    sys.addaudithook(check)


def main():
    with atheris.instrument_imports(["shared_core", "laya_plugins"], exclude=kernel_modules()):
        from tests.fuzz.targets import TARGETS, check

    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=240)
    parser.add_argument("--folder", type=Path, help="keeps the corpus and findings between runs")
    options = parser.parse_args()

    target = TARGETS[options.target]
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="fuzz-"))).resolve() / options.target
    for name in ("corpus", "findings", "work"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(folder / "work")
    logging.getLogger("laya_plugins").setLevel(logging.ERROR)
    run, shortest = target.open(folder / "work"), {}
    for number, seed in enumerate(target.seeds):
        run(seed)  # loads any kernels now, which would otherwise count as a hang
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)

    def test_one_input(data):
        try:
            check(run, data)
        except Exception as error:
            frames = reversed(traceback.extract_tb(error.__traceback__))
            frame = next(f for f in frames if Path(f.filename).is_relative_to(ROOT))
            name = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if name not in shortest:
                print(f"FINDING {folder / 'findings' / name}", file=sys.stderr)
                traceback.print_exc(limit=-8)
            shortest[name] = min(shortest.get(name, data), data, key=len)
            (folder / "findings" / name).write_bytes(shortest[name])

    flags = [f"-max_total_time={options.seconds}", f"-artifact_prefix={folder / 'findings'}/"]
    arguments = [sys.argv[0], *LIMITS, *flags, str(folder / "corpus")]
    confine(folder)
    atheris.Setup(arguments, test_one_input, custom_mutator=mutator(target))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
