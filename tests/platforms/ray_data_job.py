"""A script that runs the example for Ray Data on two nodes, on loopback."""

import json
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster
from ray_data import decide

from ray_deployment import batch_predictor

bundle, records, decisions, folder = sys.argv[1:]
NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 200_000_000}
cluster = Cluster(
    initialize_head=True, head_node_args=NODE | {"num_cpus": 2, "include_dashboard": False}
)
cluster.add_node(**NODE, num_cpus=2, resources={"second": 1})
ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
ray.data.DataContext.get_current().enable_progress_bars = False
decide(bundle, records, decisions)

predictor = batch_predictor(bundle)
Path(bundle).rename(Path(folder, "moved"))  # so the second node must get it through Ray
options = {"compute": ray.data.ActorPoolStrategy(size=1), "resources": {"second": 1}}
rows = ray.data.read_parquet(records).map_batches(predictor, **options).take_all()
actions = {int(row["order"]): row["decision_action"] for row in rows}
Path(folder, "actions.json").write_text(json.dumps(actions))
ray.shutdown()
cluster.shutdown()
