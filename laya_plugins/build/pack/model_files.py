"""Reads a saved model from a library's native format, a pickle or an MLflow folder."""

import importlib
import json
from pathlib import Path
from typing import Any

import onnx

from laya_plugins.build.pack.graph import Unconvertible
from laya_plugins.errors import UsageError

MLMODEL = "MLmodel"
PICKLES = (".pkl", ".pickle", ".joblib")
SUFFIXES = (".onnx", ".json", ".ubj", ".txt", ".cbm", ".skops", ".pt", ".pth", *PICKLES)

_PACKAGES = {"sklearn": "scikit-learn", "imblearn": "imbalanced-learn", "yaml": "pyyaml"}
_TRUSTED = ("sklearn.", "imblearn.", "xgboost.", "lightgbm.", "catboost.", "scipy.", "numpy.")
_TRUSTED_TYPES = ("collections.OrderedDict", "collections.defaultdict", "functools.partial")
_FLAVOURS = {
    "sklearn": "pickled_model",
    "xgboost": "data",
    "lightgbm": "data",
    "catboost": "data",
    "onnx": "data",
    "pytorch": "model_data",
}
"""For each MLflow flavour, the key in `MLmodel` that names the model file."""


def read(path: Path) -> Any:
    """Load the model at `path`. Raises `UsageError`, or `Unconvertible` if it is unsupported."""
    try:
        return _read_mlflow(path) if path.is_dir() else _read_file(path)
    except (UsageError, Unconvertible):
        raise
    except ImportError as error:
        module = str(error.name).partition(".")[0]
        raise UsageError(
            f"reading {path} needs {module}; run: pip install {_PACKAGES.get(module, module)}, or "
            "if that is your own code, run pack in the folder that contains it"
        ) from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"{path} cannot be read ({reason}); expected ONNX, XGBoost's, LightGBM's or CatBoost's "
            "own format, a .skops file, an MLflow folder, or a pickle named .pkl, .joblib or .pt"
        ) from None


def factory_code(path: Path | None) -> tuple[Path, str, str]:
    """Return what a factory needs: the file to bundle, a module to import, and loading code."""
    if path and (path / MLMODEL).is_file():
        flavour = next((name for name in _flavours(path) if name in _FLAVOURS), "pyfunc")
        return path, f"mlflow.{flavour}", f"mlflow.{flavour}.load_model(str(bundle))"
    file = path if path and path.is_file() else Path("model.joblib")
    path_code = f"bundle / {json.dumps(file.name, ensure_ascii=False)}"
    if file.suffix in PICKLES:
        return file, "joblib", f"joblib.load({path_code})"
    if file.suffix == ".skops":
        trusted = importlib.import_module("skops.io").get_untrusted_types(file=file)
        return file, "skops.io", f"skops.io.load({path_code}, trusted={trusted})"
    if file.suffix == ".cbm" or (file.suffix == ".json" and _is_catboost_json(_head(file))):
        loader = type(_read_file(file)).__name__
        arguments = path_code + ', "json"' * (file.suffix == ".json")
        return file, "catboost", f"catboost.{loader}().load_model({arguments})"
    if file.suffix in (".json", ".ubj"):
        return (
            file,
            "xgboost",
            f"(model := xgboost.XGBClassifier()).load_model({path_code}) or model",
        )
    return Path("model.joblib"), "joblib", 'joblib.load(bundle / "model.joblib")'


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _is_catboost_json(head: bytes) -> bool:
    return b'"features_info"' in head or b'"ctr_data"' in head


def _read_file(path: Path) -> Any:
    """Load one file. Unpickling runs code, so only a file with a pickle suffix is unpickled."""
    head = _head(path)
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    if path.suffix in PICKLES:
        import joblib

        return joblib.load(path)
    if path.suffix in (".pt", ".pth"):
        import torch

        return torch.load(path, map_location="cpu", weights_only=False)
    if path.suffix == ".skops":
        return _read_skops(path)
    if head.startswith(b"CBM1"):
        return _read_catboost(path, "cbm")
    if start.startswith(b"tree"):
        import lightgbm

        return lightgbm.Booster(model_str=path.read_text(encoding="utf-8-sig"))
    if start.startswith(b"{") and b'"num_tree_per_iteration"' in head:
        raise UsageError(
            f"{path} is LightGBM's dump_model(), which LightGBM cannot load, so the bundle cannot "
            'be compared with it; save the model with booster.save_model("model.txt")'
        )
    if start.startswith(b"{") and _is_catboost_json(head):
        return _read_catboost(path, "json")
    if start.startswith(b"{"):
        return _read_xgboost(path.read_bytes().removeprefix(b"\xef\xbb\xbf").lstrip())
    if head.startswith(b"binf") or any(name in head[136:200] for name in (b"gbtree", b"dart")):
        raise UsageError(
            f"{path} is in XGBoost's old binary format, which version 3.1 dropped; load it with "
            'xgboost 3.0 or older, and save it with save_model("model.json")'
        )
    model = onnx.load(path, format="protobuf")
    if not model.graph.node:
        raise ValueError("it holds no graph")
    return model


def _read_xgboost(saved: bytes) -> Any:
    """Load as the class that saved it, since an estimator and a `Booster` predict differently."""
    import xgboost

    booster = xgboost.Booster(model_file=bytearray(saved))
    kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    if kind not in ("classifier", "regressor"):
        return booster
    model = xgboost.XGBClassifier() if kind == "classifier" else xgboost.XGBRegressor()
    model.load_model(bytearray(saved))
    return model


def _read_catboost(path: Path, file_format: str) -> Any:
    import catboost

    from laya_plugins.build.pack.convert.catboost import kind

    is_regressor = kind(catboost.CatBoost().load_model(str(path), file_format)) == "scores"
    model = catboost.CatBoostRegressor() if is_regressor else catboost.CatBoostClassifier()
    return model.load_model(str(path), file_format)


def _read_skops(path: Path) -> Any:
    """Load a skops file.

    The format exists to avoid running unknown code, so this trusts only types from the libraries
    that can be converted.
    """
    import skops.io

    types = skops.io.get_untrusted_types(file=path)
    for name in types:
        if not name.startswith(_TRUSTED) and name not in _TRUSTED_TYPES:
            raise Unconvertible(f"{name!r}, an untrusted type in {path}")
    return skops.io.load(path, trusted=types)


def _flavours(folder: Path) -> dict[str, Any]:
    import yaml

    return dict(yaml.safe_load((folder / MLMODEL).read_bytes())["flavors"])


def _read_mlflow(folder: Path) -> Any:
    """Load the native model, without importing MLflow or the folder's own code."""
    flavours = _flavours(folder)
    for name, key in _FLAVOURS.items():
        if name in flavours:
            path = folder / flavours[name][key]
            if (path / "model.pt2").exists():
                raise UsageError(
                    f"{folder} holds an exported PyTorch program, which cannot be packed; save the "
                    'module with mlflow.pytorch.save_model(..., serialization_format="pickle")'
                )
            return _read_file(path / "model.pth" if path.is_dir() else path)
    raise Unconvertible(f"an MLflow model of the flavour {', '.join(map(repr, flavours))}")
