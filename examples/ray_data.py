"""Decides a folder of Parquet files with Ray Data, and writes them with their decisions.

Usage, on a Ray cluster: python ray_data.py BUNDLE RECORDS DECISIONS
"""

import sys

import ray

from ray_deployment import batch_predictor


def decide(bundle: str, records: str, decisions: str, actors: int = 2) -> None:
    ray.data.read_parquet(records).map_batches(
        batch_predictor(bundle),
        batch_format="pyarrow",
        batch_size=4096,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    ).write_parquet(decisions)


if __name__ == "__main__":
    ray.init(address="auto")
    decide(*sys.argv[1:])
