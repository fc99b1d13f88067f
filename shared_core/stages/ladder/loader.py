"""Loading a model's rungs, and logging those that are down."""

import logging

import numpy as np

from shared_core.api.rungs import CUDA, RUNGS
from shared_core.api.settings import Settings
from shared_core.stages.batch import Batch
from shared_core.stages.ladder import routing
from shared_core.stages.ladder.base import Model, RungDownError, Scorer
from shared_core.stages.ladder.rung import ProbeSample, Rung
from shared_core.stages.ladder.self_test import SelfTest, SelfTestError
from shared_core.system import gpus

log = logging.getLogger("laya_plugins")


def load_rungs(
    model: Model, examples: Batch, self_test: SelfTest, settings: Settings
) -> dict[str, Rung | RungDownError]:
    """Return each requested rung that the model has, from the top, or why it is down."""
    loaders, requested = model.rungs(settings), settings.rungs or RUNGS
    loaded: dict[str, Rung | RungDownError] = {}
    for name in (name for name in RUNGS if name in requested and name in loaders):
        try:
            self_test.check(score := loaders[name]())
            loaded[name] = _create_rung(name, score, examples)
        except RungDownError as reason:
            loaded[name] = _without_references(reason)
    cpu_rungs = [r for r in loaded.values() if isinstance(r, Rung) and r.takes_small_batches]
    if cpu_rungs:
        model.trim(cpu_rungs[0].name)
    if isinstance(gpu := loaded.get(CUDA), Rung):
        gpu.max_rows = settings.batch_rows or model.gpu_batch_rows or gpu.max_rows
        try:
            if cpu_rungs:
                gpu.min_rows = _min_rows(gpu, cpu_rungs[0], model, examples, settings)
        except RungDownError as reason:
            loaded[CUDA] = _without_references(reason)
    for name, outcome in loaded.items():
        if isinstance(outcome, RungDownError):
            _log_down(name, outcome, settings)
    return loaded


def _create_rung(name: str, score: Scorer, examples: Batch) -> Rung:
    """Create a rung whose probe is the first example that it can answer."""
    probes = [ProbeSample(examples, row) for row in np.arange(len(examples))[:, None]]
    rung = Rung(name, score, probes[0])
    rung.probe = next((probe for probe in probes if not rung.check_sample(probe)), rung.probe)
    return rung


def _without_references(reason: RungDownError) -> RungDownError:
    """Drop an error's tracebacks, which would keep the rung's memory in use."""
    reason.__context__ = reason.__cause__ = None
    return reason.with_traceback(None)


def _min_rows(gpu: Rung, cpu: Rung, model: Model, examples: Batch, settings: Settings) -> int:
    if not (rows := settings.cuda_min_rows):
        rows = routing.measure_min_rows(gpu, cpu, examples) if model.gpu_batch_rows else 1
    if rows == routing.NEVER:
        raise RungDownError(
            f"the {cpu.name} rung was as fast at every batch size that was tried; serve "
            "this model without a GPU, or set cuda_min_rows to use it anyway",
            "slower",
        )
    log.info("rung cuda takes batches of %d or more, and rung %s smaller ones", rows, cpu.name)
    return rows


def _log_down(name: str, reason: RungDownError, settings: Settings) -> None:
    if name == CUDA and gpus.has_gpu(settings):
        silence = "To use only the CPU, without this warning, set device to -1"
        log.warning(
            "GPU %d is unused, as rung cuda is down: %s. %s", settings.device, reason, silence
        )
        return
    # The default and a hardware profile mean "this rung and all below it", with `cuda` above them
    # if there is a GPU. A rung that is down is then expected, unless the profile chose it.
    requested = settings.rungs or RUNGS
    if requested != RUNGS and gpus.has_gpu(settings):
        requested = tuple(rung for rung in requested if rung != CUDA)
    is_expected = requested == RUNGS or (
        requested == RUNGS[-len(requested) :] and name != requested[0]
    )
    level = (
        logging.INFO if is_expected and not isinstance(reason, SelfTestError) else logging.WARNING
    )
    log.log(level, "rung %s is down: %s", name, reason)
