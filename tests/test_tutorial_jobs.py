"""The longer tutorials run as written, each in one shell, and print what their pages show."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from laya_plugins.deploy.serve.plan import free_port
from tests.programs import need_program
from tests.test_tutorial import assert_shown, read_steps

pytestmark = [pytest.mark.platform, pytest.mark.xdist_group("platforms")]

SEPARATOR = "-- next step --"
PATIENT = {  # so that a busy machine changes no outcome
    "LAYA_PLUGINS_REDIS_TIMEOUT_MS": "20000",
    "LAYA_PLUGINS_MAX_CANDIDATE_SLOWDOWN": "1e9",
}


def follow(page, folder, replacements):
    """Run a page's steps after the installation, with free ports in place of its own."""
    install, *steps = read_steps(page)
    assert "pip install" in install.code
    replacements |= {port: str(free_port()) for port in ("6390", "8000", "8001")}

    def localised(code):
        return re.sub("|".join(map(re.escape, replacements)), lambda m: replacements[m[0]], code)

    for step in (step for step in steps if step.language != "sh"):
        (folder / step.code.split()[1]).write_text(localised(step.code))
    shell_steps = [step for step in steps if step.language == "sh"]
    script = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
    script += f"echo '{SEPARATOR}'\n".join(localised(step.code) for step in shell_steps)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = subprocess.run(
        ["timeout", "1500", "bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | PATIENT | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    (folder / "printed.txt").write_text(result.stdout)
    assert result.returncode == 0, result.stdout
    for step, printed in zip(shell_steps, result.stdout.split(SEPARATOR), strict=True):
        assert_shown(step, printed)


def test_payments(tmp_path):
    need_program("redis-server")
    both_have_it = (
        """until [ "$(cat trace/trace-* | grep -c '"type":"list"')" = 2 ]; do sleep 1; done"""
    )
    follow("tutorial-payments.md", tmp_path, {"sleep 1    #": f"{both_have_it} #"})


def test_tickets(tmp_path):
    need_program("grpcurl")
    need_program("node")
    follow("tutorial-tickets.md", tmp_path, {})
