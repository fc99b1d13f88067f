"""Builds a wheel of the current installation, so that another environment runs the same code."""

import importlib.util
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from shared_core.toolkit.bundles import Manifest
from shared_core.toolkit.models import gpu_libraries

PACKAGES = ("bento_service", "laya_plugins", "ray_deployment", "shared_core", "triton_backend")


def write_wheel(folder: Path) -> Path:
    """Write a wheel of the installed packages into `folder`, and return its path."""
    installed = metadata.distribution("laya-plugins")
    stem = f"laya_plugins-{installed.version}"
    folder.mkdir(parents=True, exist_ok=True)
    with WheelFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for package in PACKAGES:
            spec = importlib.util.find_spec(package)  # an adapter's platform may not be installed
            root = Path(str(spec and spec.origin)).parent
            for file in sorted(root.rglob("*")):
                if file.is_file() and "__pycache__" not in file.parts:
                    wheel.writestr(file.relative_to(root.parent).as_posix(), file.read_bytes())
        for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
            wheel.writestr(f"{stem}.dist-info/{name}", installed.read_text(name) or "")
    return path


def extras_for(manifest: Manifest, gpu: bool) -> list[str]:
    """List the extras that a deployment of this bundle needs, besides its platform's."""
    extras = ["otel", "redis", "checkpoint" if manifest.model.question else "text"]
    if manifest.model.dtypes:
        extras.append("pack")  # for pandas
    # A checkpoint's PyTorch brings its own CUDA libraries, and a Python model needs its owner's.
    if gpu and manifest.model.path and not manifest.model.question:
        extras.append("gpu")
    return extras


def install_command(wheel: str, extras: Sequence[str]) -> str:
    """Return the shell command with which a Dockerfile installs a wheel and these extras."""
    install = "pip install --no-cache-dir"
    command = f'{install} "{wheel}[{",".join(extras)}]"'
    return f"{command} \\\n && {install} {gpu_libraries.REINSTALL}" if "gpu" in extras else command


def requirements(*extras: str) -> list[str]:
    """List the requirements of the base install and of these extras."""
    extra_markers = [f"extra == '{extra}'" for extra in extras]
    parts = [line.partition(";") for line in metadata.requires("laya-plugins") or ()]
    chosen = [
        part for part in parts if not part[2] or any(marker in part[2] for marker in extra_markers)
    ]
    other_markers = (
        re.sub(r"( and )?extra == '\w+'", "", marker).strip() for _, _, marker in chosen
    )
    return [
        "; ".join(filter(None, (part[0].strip(), marker)))
        for part, marker in zip(chosen, other_markers, strict=True)
    ]
