"""A wheel of this very installation, so that another environment runs the same code."""

import importlib.util
import re
from importlib import metadata
from pathlib import Path

from wheel.wheelfile import WheelFile

from shared_core.toolkit.bundles import Manifest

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


def extras_for(manifest: Manifest) -> list[str]:
    """Beside its platform's, for wherever a bundle is deployed."""
    frames = ["pack"] * bool(manifest.model.dtypes)  # for pandas
    return ["redis", "checkpoint" if manifest.model.question else "text", *frames]


def requirements(*extras: str) -> list[str]:
    """What the base install needs, and these extras."""
    wanted = [f"extra == '{extra}'" for extra in extras]
    parts = [line.partition(";") for line in metadata.requires("laya-plugins") or ()]
    chosen = [part for part in parts if not part[2] or any(own in part[2] for own in wanted)]
    others = (re.sub(r"( and )?extra == '\w+'", "", marker).strip() for _, _, marker in chosen)
    return [
        "; ".join(filter(None, (p[0].strip(), own))) for p, own in zip(chosen, others, strict=True)
    ]
