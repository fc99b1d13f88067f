"""What is fuzzed. Each target takes a folder, and returns a function from bytes to a result."""

import asyncio
import contextlib
import gzip
import io
import itertools
import json
import logging
import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from laya_plugins import LayaError, Runtime
from laya_plugins.io.chunks import decide_rows, rows_for
from laya_plugins.io.options import ReadOptions
from laya_plugins.io.reader import read_rows
from shared_core.api.settings import ANY_TIME, Settings
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.pipeline.builder import batch_shape, build_pipeline
from shared_core.pipeline.executor import run_stages
from shared_core.pipeline.resources import SharedResources
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving import dispatch
from shared_core.serving.service import Service
from shared_core.stages.parse.layout import build_fields
from shared_core.stages.parse.parser import Parser
from shared_core.stages.rules import formatter
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.syntax import parse_rules
from tests.bundles import feature, graph, linear, write
from tests.fuzz import seeds

# These are not read from the environment, so they allow no Python model, Redis, trace or snapshot.
SETTINGS = Settings(
    threads=1, hang_ms=60_000, budget_ms=60_000, max_skew_seconds=ANY_TIME, allow_explain=True
)
ANY_WIDTH = graph("""
    any_width (float[N, W] x) => (float[N, 2] p) <int64[1] axis = {1}, float[2] w = {0, 0.05}>
    { mean = ReduceMean(x, axis)  z = Mul(mean, w)  p = Softmax(z) }""")
_NOT_PARSED_BACK = re.compile(r"\\[bf]|Infinity|\[(0|\d{10})")
"""What the formatter writes and the parser reads otherwise. A fix would change digests."""


def check(run, data):
    """Run a target. The only error that it may raise is a `LayaError` that can be printed."""
    try:
        run(data)
    except LayaError as error:
        str(error).encode()


def _write_bundle(folder):
    rules, _, entries = seeds.RULES[0].partition(seeds.LIST_FOLLOWS)
    return write(
        folder,
        features=seeds.FEATURES,
        onnx=linear(np.arange(16).reshape(8, 2) / 100, [0, 0]),
        rules=rules,
        fallback_actions=["review"],
        files={"lists/known.txt": entries},
    )


def rules(folder):
    """The input is a rules file, and then the list `@known`. The result is the rules, formatted."""
    bundle = Folder(_write_bundle(folder))
    manifest = read_manifest(bundle)
    fields = build_fields(manifest.features, bundle, SETTINGS)

    def run(data):
        text, _, entries = data.partition(seeds.LIST_FOLLOWS)
        (folder / "rules.laya").write_bytes(text)
        (folder / "lists/known.txt").write_bytes(entries)
        policy = Policy(bundle, manifest, fields, SETTINGS)
        batch = Parser(fields, batch_shape(manifest, policy), SETTINGS).examples(2)
        batch.counts[:] = 1
        policy.apply(batch)
        msgspec.json.encode([(rule.name, rule.flags) for rule in policy.rules])  # as in a decision
        texts = [formatter.clauses(rule) for rule in policy.written_rules]
        for text in itertools.filterfalse(_NOT_PARSED_BACK.search, texts):
            try:
                [rule] = parse_rules(f"rule r {{ {text} }}", "formatted", 1)
            except LayaError as error:
                raise AssertionError(f"{text} does not parse") from error
            assert formatter.clauses(rule) == text
        return texts

    return run


def manifest(folder):
    """The input is `laya.toml`. The result is the digest.

    The folder holds no question file, so no manifest can make it load a checkpoint.
    """
    table = io.BytesIO()
    np.save(table, np.ones((2, 3)))
    files = {"values.txt": "DE\nUS\n", "table.npy": table.getvalue(), "lists/known.txt": "7\n"}
    write(folder, onnx=ANY_WIDTH, rules="rule r { when: amount > 9 then: add flag f }", files=files)
    settings = msgspec.structs.replace(SETTINGS, rungs=("cpu", "rules"))  # LLVM would be slow

    def run(data):
        (folder / "laya.toml").write_bytes(data)
        pipeline = build_pipeline(folder, SharedResources.offline(settings))
        run_stages(pipeline, pipeline.parser.examples(2))
        return pipeline.bundle.digest

    return run


def tensors(folder):
    """The input is a letter for the route, and then a request. The result is the response."""
    numbers = [feature("amount"), feature("v", "vector", size=2)]
    bundles = [
        _write_bundle(folder / "payments"),
        write(
            folder / "n",
            name="numbers",
            features=numbers,
            fallback_actions=["review"],
            onnx=linear(np.eye(3, 2), [0, 0]),
        ),
    ]
    endpoint = Endpoint(Service.load(bundles, SETTINGS))

    async def post(path, body, encoding=""):
        async def chunks():
            yield body

        reply = await endpoint.http("POST", path, {"content-encoding": encoding}, chunks())
        assert reply.status in (200, 404, 413, 422)
        return json.loads(reply.body)

    def infer(records, flag=None):
        return endpoint.grpc("ModelInfer", seeds.infer_request(records.split(b"\n"), flag), None)

    routes = {
        b"g": lambda body: endpoint.grpc("ModelInfer", body, None),
        b"m": lambda body: endpoint.grpc("ModelMetadata", body, None),
        b"r": infer,  # a record on each line, so that the lengths in the message stay right
        b"p": lambda body: infer(body, "partial"),
        b"h": lambda body: post("/v1/decide", body),
        b"z": lambda body: post("/v1/decide", body, "gzip"),
        b"Z": lambda body: post("/v1/decide", body, "zstd"),
        b"q": lambda body: post("/v1/systemone", body),
    }

    def run(data):
        with _raising_what_is_logged():
            return asyncio.run(routes.get(data[:1], routes[b"g"])(data[1:]))

    return run


@contextlib.contextmanager
def _raising_what_is_logged():
    """A server logs an unexpected exception and answers `Unavailable`, which would hide it."""
    errors = []
    handler = logging.Handler()
    handler.emit = lambda record: record.exc_info and errors.append(record.exc_info[1])
    dispatch.log.addHandler(handler)
    try:
        yield
    finally:
        dispatch.log.removeHandler(handler)
        if errors:
            raise errors[0]


def files(folder):
    """The input is a letter for the variant, and then a file. The result is each row's outcome."""
    runtime, path = Runtime(_write_bundle(folder / "payments"), SETTINGS), folder / "records"
    options = {
        b"o": ReadOptions("cp1252", ";", ",", "dmy"),
        b"j": ReadOptions("shift_jis", date_order="mdy"),
    }
    encoders = {b"z": gzip.compress, b"w": lambda raw: raw.decode("latin-1").encode("utf-16")}

    def run(data):
        variant = data[:1]
        path.write_bytes(encoders.get(variant, bytes)(data[1:]))
        if variant == b"n":  # with no schema, as `pack` and `train` read
            return list(read_rows(path, ReadOptions()))
        rows = rows_for(runtime._current(), path, options.get(variant, ReadOptions()))
        decisions = [decision for _, decision in decide_rows(runtime, rows)]
        msgspec.json.encode(decisions)
        return [decision.error or decision.action for decision in decisions]

    return run


class Target(NamedTuple):
    open: Callable
    seeds: list[bytes]
    tokens: list[bytes]


TARGETS = {
    "rules": Target(rules, seeds.RULES, seeds.RULE_TOKENS),
    "manifest": Target(manifest, seeds.MANIFESTS, seeds.MANIFEST_TOKENS),
    "tensors": Target(tensors, seeds.REQUESTS, seeds.JSON_TOKENS),
    "files": Target(files, seeds.FILES, seeds.FILE_TOKENS),
}
