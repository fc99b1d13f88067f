"""A network in a bundle: as ONNX to serve, and as a NumPy archive, with no pickle, to train on."""

import contextlib
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import tomli_w
import tomlkit
import torch

from laya_plugins.build.pack.networks import export_torch
from laya_plugins.build.train.config import NetworkConfig
from laya_plugins.build.train.network import Network, Ramps
from laya_plugins.deploy.export.files import copy_bundle
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import MANIFEST, Folder, read_manifest

MODEL = "model.onnx"
WEIGHTS = "training.npz"
FORMAT = 1


def write(folder: Path, network: Network, example: torch.Tensor) -> None:
    export_torch(network.eval(), {"features": example}, folder / MODEL)
    weights = {name: own.numpy() for name, own in network.state_dict().items()}
    design = msgspec.json.encode(network.design).decode()
    np.savez(folder / WEIGHTS, format=FORMAT, design=design, inputs=example.shape[1], **weights)


def read(folder: Path) -> tuple[Network, int]:
    """With how many inputs it takes."""
    if not (folder / WEIGHTS).is_file():
        raise UsageError(f"{folder} has no {WEIGHTS}; only a bundle that `train` wrote can go on")
    try:
        with np.load(folder / WEIGHTS, allow_pickle=False) as archive:
            arrays = dict(archive)
        if (found := arrays.pop("format").item()) != FORMAT:
            raise ValueError(f"its format is {found}, and this release reads {FORMAT}")
        design = msgspec.json.decode(arrays.pop("design").item(), type=NetworkConfig)
        inputs = int(arrays.pop("inputs"))
        weights = {name: torch.from_numpy(own) for name, own in arrays.items()}
        tables = {k.removeprefix("ramps."): v for k, v in weights.items() if k.startswith("ramps.")}
        network = Network(Ramps(**tables), design)
        network.load_state_dict(weights)
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{folder / WEIGHTS} cannot be read: {error}") from None
    return network.eval(), inputs


def rename(folder: Path, name: str, version: str) -> None:
    """In the manifest's text, so that the user's comments stay."""
    manifest = tomlkit.parse(Folder(folder).text(MANIFEST))
    manifest.update(name=name, version=version)
    (folder / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")


@contextlib.contextmanager
def model_alone(bundle: Path) -> Iterator[Path]:
    """A copy with no rules, gates or features but the model's, which is all that its data has."""
    folder = Folder(bundle)
    keys, features = tomllib.loads(folder.text(MANIFEST)), read_manifest(folder).record_features
    read = {own.name for own in features if own.in_model}
    kept = {key: keys[key] for key in ("format", "name", "version", "model")}
    kept["features"] = [own for own in keys["features"] if own["name"] in read]
    kept["model"].pop("bands", None)
    with tempfile.TemporaryDirectory() as scratch:
        copy_bundle(bundle, Path(scratch))
        Path(scratch, MANIFEST).write_text(tomli_w.dumps(kept), encoding="utf-8")
        yield Path(scratch)
