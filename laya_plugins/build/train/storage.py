"""Storing a network in a bundle: as ONNX for serving, and as a NumPy archive for more training.

The archive contains no pickle.
"""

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
from laya_plugins.build.train.inputs import as_given
from laya_plugins.build.train.network import Network, Ramps
from laya_plugins.deploy.export.files import copy_bundle
from laya_plugins.errors import UsageError
from shared_core.toolkit.bundles import MANIFEST, Folder, read_manifest

MODEL = "model.onnx"
WEIGHTS = "training.npz"
FORMAT = 1


def write(folder: Path, network: Network, example: torch.Tensor) -> None:
    """Write the ONNX graph and the weights. `example` is a batch of inputs for the export."""
    export_torch(network.eval(), {"features": example}, folder / MODEL)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    config = msgspec.json.encode(network.config).decode()
    np.savez(folder / WEIGHTS, format=FORMAT, design=config, inputs=example.shape[1], **weights)


def read(folder: Path) -> tuple[Network, int]:
    """Return a bundle's network and its number of inputs. Raises `UsageError` if unreadable."""
    if not (folder / WEIGHTS).is_file():
        raise UsageError(
            f"{folder} has no {WEIGHTS}; only a bundle that `train` wrote can be trained further. "
            "For a router, give --encoder and all of the data again"
        )
    try:
        with np.load(folder / WEIGHTS, allow_pickle=False) as archive:
            arrays = dict(archive)
        if (version := arrays.pop("format").item()) != FORMAT:
            raise ValueError(f"its format is {version}, and this release reads {FORMAT}")
        config = msgspec.json.decode(arrays.pop("design").item(), type=NetworkConfig)
        inputs = int(arrays.pop("inputs"))
        weights = {name: torch.from_numpy(array) for name, array in arrays.items()}
        tables = {k.removeprefix("ramps."): v for k, v in weights.items() if k.startswith("ramps.")}
        network = Network(Ramps(**tables), config)
        network.load_state_dict(weights)
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{folder / WEIGHTS} cannot be read: {error}") from None
    return network.eval(), inputs


def rename(folder: Path, name: str, version: str) -> None:
    """Set the manifest's name and version, and keep the user's comments."""
    manifest = tomlkit.parse(Folder(folder).text(MANIFEST))
    manifest.update(name=name, version=version)
    (folder / MANIFEST).write_text(tomlkit.dumps(manifest), encoding="utf-8")


@contextlib.contextmanager
def model_only_copy(bundle: Path) -> Iterator[Path]:
    """Yield a temporary copy of the bundle with no rules, gates, bands or rule-only features.

    The training data has only the model's features, so the full bundle might reject it.
    Windows become plain numbers, as they are in that data.
    """
    folder = Folder(bundle)
    manifest, features = tomllib.loads(folder.text(MANIFEST)), read_manifest(folder).model_features
    reduced = {key: manifest[key] for key in ("format", "name", "version", "model")}
    reduced["features"] = [msgspec.to_builtins(as_given(feature)) for feature in features]
    reduced["model"].pop("bands", None)
    with tempfile.TemporaryDirectory() as scratch:
        copy_bundle(bundle, Path(scratch))
        Path(scratch, MANIFEST).write_text(tomli_w.dumps(reduced), encoding="utf-8")
        yield Path(scratch)
