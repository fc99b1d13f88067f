"""Kernels where Numba's cache or Numba itself cannot be used."""

import os
import subprocess
import sys

PROGRAM = """
import resource, signal, sys
from shared_core.native.jit import kernel

if "full" in sys.argv:  # every write to a file fails from here on
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

@kernel
def double(x: int) -> int:
    return 2 * x

print(double(21))
"""


def run(*arguments, **variables):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "0"} | variables
    return subprocess.run([sys.executable, *arguments], capture_output=True, env=environment)


def test_on_a_full_disk_a_kernel_compiles_without_the_cache(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    cache = tmp_path / "cache"
    assert run(program, "full", NUMBA_CACHE_DIR=str(cache)).stdout == b"42\n"
    assert not list(cache.rglob("*.nbc"))
    assert run(program, NUMBA_CACHE_DIR=str(cache)).stdout == b"42\n"
    assert list(cache.rglob("*.nbc"))


def test_with_the_jit_disabled_a_command_says_why_it_cannot_run(bundle):
    main = "from laya_plugins.cli import main; main()"
    result = run("-c", main, "check", bundle(), NUMBA_DISABLE_JIT="1")
    assert result.returncode != 0
    assert b"NUMBA_DISABLE_JIT is set" in result.stderr
    assert b"Traceback" not in result.stderr
