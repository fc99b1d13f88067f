"""A script that starts a local Ray with default settings, and deploys to it with `serve run`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ray
from ray import serve

from ray_deployment.local import run_until_stopped, start_ray

folder, *commands = sys.argv[1:]
start_ray(folder)
program = [Path(sys.executable).with_name("serve"), "run", "--non-blocking"]
program += ["--address", ray.get_runtime_context().gcs_address]
Path(folder, "program.json").write_text(json.dumps([list(map(str, program)), dict(os.environ)]))
for command in commands:
    subprocess.run([*program, *command.split("|")], check=True)
while states := {app.status for app in serve.status().applications.values()} - {"RUNNING"}:
    assert "DEPLOY_FAILED" not in states, serve.status()
    time.sleep(1)
run_until_stopped({}, folder)
