"""A script that runs a two-node Ray cluster on loopback.

The test drives it by creating the files `update` and `kill` in its folder.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import ray
from ray import serve
from ray.cluster_utils import Cluster

folder, old_project, new_project = map(Path, sys.argv[1:])
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 1}  # for scheduling only


def deploy(project):
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "serve.yaml"]
    subprocess.run([*command, "--address", cluster.address], check=True, cwd=project)


def wait_for(condition):
    while not condition():
        time.sleep(0.5)


def running_replicas():
    application = serve.context._get_global_client().get_serve_details()["applications"]["laya"]
    assert application["status"] != "DEPLOY_FAILED", application["message"]
    replicas = application["deployments"].get("LayaDeployment", {"replicas": []})["replicas"]
    return [replica for replica in replicas if replica["state"] == "RUNNING"]


os.chdir(old_project)  # the head node resolves the bundle's relative path
os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # an empty list would contradict `num_gpus`
os.environ["RAY_TMPDIR"] = str(folder)
head = NODE | {"include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
deploy(old_project)
wait_for(running_replicas)
shutil.rmtree(next(old_project.glob("laya-*")))  # so the second node must get it through Ray
worker = cluster.add_node(**NODE)
wait_for(lambda: len({replica["node_id"] for replica in running_replicas()}) == 2)
wait_for(lambda: ray.available_resources().get("GPU") == 1.5)
(folder / "started").touch()

wait_for((folder / "update").exists)
old_replica_ids = {replica["replica_id"] for replica in running_replicas()}
deploy(new_project)
wait_for(
    lambda: len({replica["replica_id"] for replica in running_replicas()} - old_replica_ids) == 2
)
(folder / "updated").touch()

wait_for((folder / "kill").exists)
raylet = psutil.Process(worker.all_processes["raylet"][0].process.pid)
for process in [*raylet.children(recursive=True), raylet]:
    process.kill()
(folder / "killed").touch()
time.sleep(600)
