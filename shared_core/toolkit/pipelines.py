"""For tools: loading a bundle and deciding records with it."""

from shared_core.explain import explainer
from shared_core.monitor.drift import MIN_DRIFT_RECORDS, Baseline, Drift
from shared_core.monitor.prometheus import PrometheusSink
from shared_core.monitor.samples import DriftWindow
from shared_core.pipeline import profiles
from shared_core.pipeline.builder import batch_shape, build_pipeline
from shared_core.pipeline.executor import execute_one, run_stages
from shared_core.pipeline.pipeline import Pipeline
from shared_core.pipeline.profiles import Machine, Trial
from shared_core.pipeline.resources import SharedResources
from shared_core.protocol.arrow import to_arrow
from shared_core.protocol.tensors import TensorSpec, inputs_of, outputs_of
from shared_core.runtime.rollouts.analysis import decisions_differ
from shared_core.runtime.runtime import Runtime
from shared_core.serving.service import Service
from shared_core.system.cpus import threads_for

__all__ = [
    "MIN_DRIFT_RECORDS",
    "Baseline",
    "Drift",
    "DriftWindow",
    "Machine",
    "Pipeline",
    "PrometheusSink",
    "Runtime",
    "Service",
    "SharedResources",
    "TensorSpec",
    "Trial",
    "batch_shape",
    "build_pipeline",
    "decisions_differ",
    "execute_one",
    "explainer",
    "inputs_of",
    "outputs_of",
    "profiles",
    "run_stages",
    "threads_for",
    "to_arrow",
]
