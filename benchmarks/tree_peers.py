"""The other ways to run a tree model on one thread, each set up to be as fast as it can be."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import daal4py
import lignum
import numpy as np
import onnx
import onnxruntime
import treelite
from onnxmltools import convert_lightgbm, convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx

Predict = Callable[[np.ndarray], np.ndarray]
Peer = tuple[Predict, type]
"""A function from rows to probabilities, and the dtype that it reads without a conversion."""

_LLEAVES = """
import sys, time, lleaves, numpy as np
model, rows = lleaves.Model(sys.argv[1]), np.load(sys.argv[2])
model.compile(cache=sys.argv[1] + ".o")
np.save(sys.argv[2], model.predict(rows, n_jobs=1))
print(flush=True)
for line in sys.stdin:
    size, calls = map(int, line.split())
    batches = [rows[n * size : (n + 1) * size] for n in range(calls)]
    start = time.perf_counter()
    for batch in batches:
        model.predict(batch, n_jobs=1)
    print(size * calls / (time.perf_counter() - start), flush=True)
"""


def library_of(model) -> str:
    return type(model).__module__.split(".")[0]


def in_process(model, width: int, folder: Path) -> dict[str, Peer]:
    """Return the peers that can run `model` in this process, by name."""
    peers = {"ONNX Runtime": _onnx_runtime(model, width, folder), "its library": _native(model)}
    if library_of(model) == "sklearn":
        return peers | ({"oneDAL": _onedal_forest(model)} if model.n_classes_ == 2 else {})
    file = _saved(model, folder)
    interpreted = lignum.load(str(file))
    peers["pylignum"] = lambda rows: interpreted.predict(rows, n_jobs=1), np.float64
    if library_of(model) != "catboost":
        compiled = lignum.load(str(file))
        compiled.compile()
        peers["pylignum, compiled"] = lambda rows: compiled.predict(rows, n_jobs=1), np.float64
    daal4py.daalinit(1)
    return peers | {"oneDAL": (daal4py.mb.convert_model(model).predict_proba, np.float32)}


@contextmanager
def lleaves(model, rows: np.ndarray, folder: Path) -> Iterator[tuple[Callable, np.ndarray]]:
    """Run lleaves, which needs an older llvmlite, in an environment and a process of its own.

    Yields a function from a batch size and a number of calls to records/s, and the probabilities.
    """
    np.save(exchange := folder / "lleaves.npy", rows.astype(np.float64))
    command = ["uv", "run", "--no-project", "--isolated", "--quiet", "--python", sys.executable]
    command += ["--with", "lleaves", "--with", "llvmlite<0.45", "python", "-c", _LLEAVES]
    with subprocess.Popen(
        [*command, _saved(model, folder), exchange], stdin=-1, stdout=-1, text=True
    ) as process:

        def run_round(size: int, calls: int) -> float:
            print(size, calls, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        process.stdout.readline()
        yield run_round, np.load(exchange)


def _saved(model, folder: Path) -> Path:
    suffix = {"xgboost": "json", "lightgbm": "txt", "catboost": "cbm"}[library_of(model)]
    getattr(model, "booster_", model).save_model(str(file := folder / f"native.{suffix}"))
    return file


def _native(model) -> Peer:
    match library_of(model):
        case "xgboost":
            model.get_booster().set_param("nthread", 1)
            return model.get_booster().inplace_predict, np.float32
        case "lightgbm":
            return lambda rows: model.booster_.predict(rows, num_threads=1), np.float64
        case "catboost":
            return lambda rows: model.predict_proba(rows, thread_count=1), np.float32
    return model.predict_proba, np.float32


def _onnx_runtime(model, width: int, folder: Path) -> Peer:
    """Convert with the library's usual converter, with a plain tensor as the output."""
    types = [("X", FloatTensorType([None, width]))]
    match library_of(model):
        case "xgboost":
            graph = convert_xgboost(model, initial_types=types)
        case "lightgbm":
            graph = convert_lightgbm(model, initial_types=types, zipmap=False)
        case "catboost":
            graph = _catboost_graph(model, folder)
        case _:
            graph = to_onnx(model, np.zeros((1, width), np.float32), options={"zipmap": False})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    name, outputs = session.get_inputs()[0].name, [session.get_outputs()[-1].name]
    return lambda rows: session.run(outputs, {name: rows})[0], np.float32


def _catboost_graph(model, folder: Path):
    model.save_model(str(file := folder / "native.onnx"), format="onnx")
    graph = (proto := onnx.load(file)).graph
    zip_map = graph.node.pop()
    graph.output[-1].CopyFrom(
        onnx.helper.make_tensor_value_info(zip_map.input[0], onnx.TensorProto.FLOAT, None)
    )
    return proto


def _onedal_forest(model) -> Peer:
    """Give oneDAL a scikit-learn forest, through Treelite. It takes only one of two classes."""
    daal4py.daalinit(1)
    forest = daal4py.mb.convert_model(treelite.sklearn.import_model(model))
    return forest.predict, np.float32
