"""The tutorial's blocks run in order, in an empty folder, and print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from laya_plugins.deploy.serve.plan import free_port
from tests.platforms.servers import ROOT

pytestmark = pytest.mark.xdist_group("tutorial")  # one worker, so that the bundle is built once


class Step(NamedTuple):
    language: str
    code: str
    output: str = ""

    @property
    def command(self):
        shell = ["bash", "-e", "-c"]
        return [*([sys.executable, "-c"] if self.language == "python" else shell), self.code]


def read_steps(name="tutorial.md"):
    """Each block of code, with the `text` block after it as its output."""
    page, steps = (ROOT / "docs" / name).read_text(), []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if language == "text":
            steps[-1] = steps[-1]._replace(output=text)
        else:
            steps.append(Step(language, text))
    return steps


INSTALL, *LOCAL_STEPS, SERVE, CALL = read_steps()


def start(step, folder):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LAYA_PLUGINS_BUDGET_MS": "60000",  # or a busy machine fails the latency check
    }
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(step.command, cwd=folder, env=environment, text=True, **streams)


def run(step, folder):
    with start(step, folder) as process:
        printed, _ = process.communicate()
    assert process.returncode == 0, f"{step.code}\n{printed}"
    return printed


def assert_shown(step, printed):
    """The page's lines were printed, in order. Numbers vary with scikit-learn's version."""

    def shapes(text):
        return [re.sub(r"\d[\d,.]*", "0", line).split() for line in text.splitlines()]

    remaining = iter(shapes(printed))
    for line in shapes(step.output):
        assert line in ([], ["..."]) or line in remaining, f"{' '.join(line)}\nis not in\n{printed}"


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The folder after every step before `serve`, and what each step printed."""
    folder = tmp_path_factory.mktemp("tutorial")
    return folder, [run(step, folder) for step in LOCAL_STEPS]


def test_only_the_installation_is_left_out():
    assert "pip install" in INSTALL.code
    assert SERVE.code.startswith("laya-plugins serve")


def test_the_steps_before_serving(followed):
    _, outputs = followed
    for step, printed in zip(LOCAL_STEPS, outputs, strict=True):
        assert_shown(step, printed)


@pytest.mark.platform
def test_serving_and_calling(followed):
    (folder, _), port = followed, free_port()
    code = f"exec {SERVE.code.strip()} --grpc-port {port} --http-port {free_port()}"
    with start(SERVE._replace(code=code), folder) as server:
        try:
            printed = ""
            while "Serving payments" not in printed:
                line = server.stdout.readline()
                assert line, printed
                printed += line
            assert_shown(SERVE, printed)
            call = CALL._replace(code=CALL.code.replace(":8001", f":{port}"))
            assert_shown(CALL, run(call, folder))
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0
