"""Installs a real Triton without Docker, from NVIDIA's wheel, in a separate virtual environment.

It cannot share our environment, because its Python stub corrupts tensors with NumPy 2.
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from laya_plugins.deploy.export.wheel import requirements, write_wheel
from laya_plugins.errors import LaunchError
from shared_core.toolkit.models import gpu_libraries, gpus

WHEEL = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def server_command() -> tuple[list[str], dict[str, str]]:
    """Return Triton's command line and environment variables, installing it on first use."""
    libpython_folder = _check_machine()
    has_gpu = bool(gpus.count() and importlib.util.find_spec("numba_cuda"))
    packages = [*requirements("text", "otel", "redis", *["gpu"] * has_gpu), "numpy<2"]
    # A Python model's library is imported from our environment, and may need our versions of these.
    for name in ("tokenizers", "huggingface-hub"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            packages.append(f"{name}=={metadata.version(name)}")
    key = hashlib.sha256(repr((WHEEL, packages, sys.base_prefix, sys.version)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    install_folder = cache / "laya-plugins" / f"triton-{key[:12]}"
    install_folder.mkdir(parents=True, exist_ok=True)
    with (install_folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (install_folder / "complete").exists():
            _set_up(install_folder, packages, has_gpu)
        _install_laya_plugins(install_folder)

    root = install_folder / "wheel/pytriton/tritonserver"
    environment = {
        # The stub ignores PYTHONPATH. It takes the packages of the first python on PATH.
        "PATH": os.pathsep.join(
            [str(install_folder / "env/bin"), os.environ.get("PATH", os.defpath)]
        ),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # our backend adds it last
        "LD_LIBRARY_PATH": os.pathsep.join(
            filter(None, [libpython_folder, os.environ.get("LD_LIBRARY_PATH")])
        ),
    }
    return [str(root / "bin/tritonserver"), f"--backend-directory={root / 'backends'}"], environment


def _check_machine() -> str:
    """Return the folder of the shared libpython, or raise if the wheel cannot run here."""
    libpython_folder = str(sysconfig.get_config_var("LIBDIR"))
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        obstacle = "runs on Linux only"
    elif PYTHON not in ("3.11", "3.12"):
        obstacle = f"needs NumPy 1.26 and so Python 3.11 or 3.12, not {PYTHON}"
    elif not any(Path(libpython_folder).glob(f"**/libpython{PYTHON}.so.1.0")):
        obstacle = f"needs a shared libpython{PYTHON} (on Debian, the package of that name)"
    else:
        return libpython_folder
    raise LaunchError(
        f"there is no tritonserver on PATH, and NVIDIA's wheel of it {obstacle}; "
        "use NVIDIA's container (docs/triton.md), or serve on ray or bento"
    )


def _set_up(install_folder: Path, packages: list[str], has_gpu: bool) -> None:
    print(f"Setting up Triton in {install_folder}; this is done once ...", file=sys.stderr)
    shutil.rmtree(install_folder / "wheel", ignore_errors=True)
    (install_folder / "installed").unlink(missing_ok=True)
    _run(sys.executable, "-m", "venv", "--clear", "--without-pip", str(install_folder / "env"))
    _install(install_folder, *packages)
    if has_gpu:
        _install(install_folder, *gpu_libraries.REINSTALL.split())
    _install(install_folder, "--no-deps", "--target", str(install_folder / "wheel"), WHEEL)
    root = install_folder / "wheel/pytriton/tritonserver"
    shutil.copy(
        root / "python_backend_stubs" / PYTHON / "triton_python_backend_stub",
        root / "backends/python",
    )
    (install_folder / "complete").touch()


def _install_laya_plugins(install_folder: Path) -> None:
    stamp = install_folder / "installed"
    with tempfile.TemporaryDirectory() as scratch:
        wheel = write_wheel(Path(scratch))
        with zipfile.ZipFile(wheel) as archive:  # hash the CRCs, since the file has timestamps
            contents = [(entry.filename, entry.CRC) for entry in archive.infolist()]
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            _install(install_folder, "--no-index", "--no-deps", "--force-reinstall", str(wheel))
            # Compile the Numba kernels once now. Otherwise every model's process would, at once.
            _run(str(install_folder / "env/bin/python"), "-I", "-c", "import triton_backend")
            stamp.write_text(digest)


def _install(install_folder: Path, *arguments: str) -> None:
    python = str(install_folder / "env/bin/python")
    if shutil.which("uv"):
        _run("uv", "pip", "install", "--quiet", "--python", python, *arguments)
    else:
        if not (install_folder / "env/bin/pip3").exists():  # uv may have done the earlier installs
            _run(python, "-m", "ensurepip")
        _run(python, "-m", "pip", "install", "--quiet", *arguments)


def _run(*command: str) -> None:
    if subprocess.run(command, stdout=sys.__stderr__).returncode:
        raise LaunchError(
            f"Triton could not be set up: `{' '.join(command)}` failed, as shown above"
        )
