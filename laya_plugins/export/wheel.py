"""A wheel of this very installation, so that another environment runs the same code."""

import base64
import hashlib
import importlib.util
import re
import zipfile
from importlib import metadata
from pathlib import Path

from shared_core.bundle.manifest import Manifest

PACKAGES = ("bento_service", "laya_plugins", "ray_deployment", "shared_core", "triton_backend")


def write_wheel(folder: Path) -> Path:
    """The same installation always gives the same bytes."""
    installed = metadata.distribution("laya-plugins")
    stem = f"laya_plugins-{installed.version}"
    files = {}
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        root = Path(str(spec and spec.origin)).parent
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                files[path.relative_to(root.parent).as_posix()] = path.read_bytes()
    for name in ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{stem}.dist-info/RECORD"] = "".join([*record, f"{stem}.dist-info/RECORD,,\n"]).encode()

    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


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


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
