"""Compiling the kernels on several cores, while the demo trains its model."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

_MODULES = ("shared_core.runtime.runtime", "shared_core.models.compiled.rung")
"""Importing these compiles about half of the kernels each."""


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Fill Numba's cache in other processes, and wait for them on exit.

    A failure is ignored here, because the server compiles whatever is missing and reports it.
    """
    with contextlib.ExitStack() as stack:
        for module in _MODULES:
            command = [sys.executable, "-c", f"import {module}"]
            stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        yield
