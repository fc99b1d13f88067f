"""The package in other environments. As tests, these take their turn on the cores."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / ".ci"


@pytest.mark.skipif(not os.environ.get("CI"), reason="installs packages: set CI, or run the script")
@pytest.mark.parametrize(
    ("script", "success"), [("old-numpy", " passed"), ("installed gpu", "gpu works")]
)
def test_in_a_new_environment(script, success):
    name, *extras = script.split()
    done = subprocess.run([SCRIPTS / name, *extras], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert success in done.stdout
