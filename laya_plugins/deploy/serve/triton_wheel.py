"""A real Triton without Docker: the server in NVIDIA's wheel, in an environment of its own.

It cannot share ours, because its Python stub corrupts tensors with NumPy 2.
"""

import contextlib
import fcntl
import hashlib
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

WHEEL = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def server() -> tuple[list[str], dict[str, str]]:
    """The program with its first arguments, and its environment. The first call installs it."""
    libraries = _check_machine()
    needed = [*requirements("text", "redis"), "numpy<2"]
    # A model's library comes from our own environment, and may need these as they are there.
    for name in ("tokenizers", "huggingface-hub"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            needed.append(f"{name}=={metadata.version(name)}")
    key = hashlib.sha256(repr((WHEEL, needed, sys.base_prefix, sys.version)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / "laya-plugins" / f"triton-{key[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (home / "complete").exists():
            _set_up(home, needed)
        _install_ourselves(home)

    root = home / "wheel/pytriton/tritonserver"
    environment = {
        # The stub ignores PYTHONPATH. It takes the packages of the first python on PATH.
        "PATH": os.pathsep.join([str(home / "env/bin"), os.environ.get("PATH", os.defpath)]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # our backend adds it last
        "LD_LIBRARY_PATH": os.pathsep.join(
            filter(None, [libraries, os.environ.get("LD_LIBRARY_PATH")])
        ),
    }
    return [str(root / "bin/tritonserver"), f"--backend-directory={root / 'backends'}"], environment


def _check_machine() -> str:
    """Returns the folder of the shared libpython."""
    libraries = str(sysconfig.get_config_var("LIBDIR"))
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        obstacle = "runs on Linux only"
    elif PYTHON not in ("3.11", "3.12"):
        obstacle = f"needs NumPy 1.26 and so Python 3.11 or 3.12, not {PYTHON}"
    elif not any(Path(libraries).glob(f"**/libpython{PYTHON}.so.1.0")):
        obstacle = f"needs a shared libpython{PYTHON} (on Debian, the package of that name)"
    else:
        return libraries
    raise LaunchError(
        f"there is no tritonserver on PATH, and NVIDIA's wheel of it {obstacle}; "
        "use NVIDIA's container (docs/triton.md), or serve on ray or bento"
    )


def _set_up(home: Path, needed: list[str]) -> None:
    print(f"Setting up Triton in {home}; this is done once ...", file=sys.stderr)
    shutil.rmtree(home / "wheel", ignore_errors=True)
    (home / "installed").unlink(missing_ok=True)
    pip = ["--without-pip"] if shutil.which("uv") else []
    _run(sys.executable, "-m", "venv", "--clear", *pip, str(home / "env"))
    _install(home, *needed)
    _install(home, "--no-deps", "--target", str(home / "wheel"), WHEEL)
    root = home / "wheel/pytriton/tritonserver"
    shutil.copy(
        root / "python_backend_stubs" / PYTHON / "triton_python_backend_stub",
        root / "backends/python",
    )
    (home / "complete").touch()


def _install_ourselves(home: Path) -> None:
    stamp = home / "installed"
    with tempfile.TemporaryDirectory() as scratch:
        wheel = write_wheel(Path(scratch))
        with zipfile.ZipFile(wheel) as archive:  # its bytes also hold the time of writing
            contents = [(entry.filename, entry.CRC) for entry in archive.infolist()]
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()
        if not stamp.exists() or stamp.read_text() != digest:
            _install(home, "--no-index", "--no-deps", "--force-reinstall", str(wheel))
            # This compiles the kernels, as each model's process otherwise would, all at once.
            _run(str(home / "env/bin/python"), "-I", "-c", "import triton_backend")
            stamp.write_text(digest)


def _install(home: Path, *arguments: str) -> None:
    python = str(home / "env/bin/python")
    if shutil.which("uv"):
        _run("uv", "pip", "install", "--quiet", "--python", python, *arguments)
    else:
        _run(python, "-m", "pip", "install", "--quiet", *arguments)


def _run(*command: str) -> None:
    if subprocess.run(command, stdout=sys.__stderr__).returncode:
        raise LaunchError(
            f"Triton could not be set up: `{' '.join(command)}` failed, as shown above"
        )
