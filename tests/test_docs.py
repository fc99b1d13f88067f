"""The examples in the docs run, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
from tritonclient.grpc import service_pb2

from laya_plugins.cli import app
from laya_plugins.deploy.serve.plan import Plan
from shared_core.api.settings import Settings
from tests import bundles, sentences
from tests.platforms.servers import ROOT, serve

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
STANDALONE = [page for page in PAGES if "tutorial" not in page.name]  # see test_tutorial*.py


def blocks(language, *pages):
    pattern = rf"^```{language}\n(.*?)^```"
    return [
        b for page in pages or PAGES for b in re.findall(pattern, page.read_text(), re.M | re.S)
    ]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A folder with the `payments` bundle that the docs describe, and a server for it."""
    root = tmp_path_factory.mktemp("docs")
    files = {"laya.toml": blocks("toml", ROOT / "docs/bundles.md")[0]}
    rules = "".join(blocks("laya", ROOT / "docs/rules.md"))
    folder = bundles.write(root / "payments", onnx=bundles.by_amount(4), rules=rules, files=files)
    with serve("in-process", Plan.on_loopback(folder)) as server:
        yield root, server.address


@pytest.mark.parametrize("code", blocks("python", *STANDALONE), ids=lambda c: c.split("\n")[0])
def test_python(code, workspace, monkeypatch):
    root, address = workspace
    monkeypatch.chdir(root)
    scope = {"__name__": "example"}
    exec(code.replace("127.0.0.1:8001", address), scope)
    assert len(scope) > 2


COMMANDS = re.findall(r"laya-plugins ([a-z][^#\n]*)", "".join(blocks("sh")))


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_parse(line):
    command, words = typer.main.get_command(app), shlex.split(re.split("[>|]", line)[0])
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    _, left_over, _ = command.make_parser(typer.Context(command)).parse_args(words)
    assert not left_over


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = Path(page.parent, target) if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_setting_is_described():
    text = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in text] == []


def test_the_proto_is_a_part_of_the_protocol():
    text, scopes, fields = (ROOT / "examples/inference.proto").read_text(), [], 0
    for line in text.splitlines():
        if opened := re.match(r"\s*(message|oneof|service) (\w+) {", line):
            outer = scopes[-1] if scopes else service_pb2
            scopes.append(getattr(outer, opened[2]) if opened[1] == "message" else outer)
        elif line.strip() == "}":
            scopes.pop()
        elif field := re.search(r"(\w+) = (\d+);", line):
            assert scopes[-1].DESCRIPTOR.fields_by_name[field[1]].number == int(field[2])
            fields += 1
    assert fields == 22


def test_the_sentences_mean_what_the_table_says(tmp_path):
    rows = re.findall(
        r"^\| (.+) \| `(.+)` \| `(.+)` \|$", (ROOT / "docs/sentences.md").read_text(), re.M
    )
    lines = [f"payments\t{sentence}\t{when} => {then}" for sentence, when, then in rows]
    assert [result[0] for result in sentences.outcomes(tmp_path, lines)] == ["understood"] * 10


def test_the_example_of_kafkas_properties_is_valid(tmp_path):
    from confluent_kafka import Producer

    from laya_plugins.stream import config

    (file := tmp_path / "kafka.properties").write_text(*blocks("properties"))
    properties = config.read_properties(file) | {"bootstrap.servers": "", "log_level": 0}
    assert len(Producer(config.for_producer(properties))) == 0
